/*
 * Brings states to where they are needed: a sequence into a slot, and a snapshot into some tier.
 * These are steps, or parts of steps, and return CACHE_WAIT until they have finished.
 *
 * A sequence is brought in after its work has been accepted, so a batch never needs all of its
 * slots at once. If that fails, the sequence is halted, and all that waits for it fails too. If its
 * only copy turns out to be damaged, it falls back to the checkpoint before.
 */
#ifndef CACHE_ENGINE_RESIDENCY_H
#define CACHE_ENGINE_RESIDENCY_H

#include "cache/engine/evict.h"

/* Starts an operation that brings the sequence in, without a turn. */
void residency_page_in(struct cache *cache, struct sequence *sequence);

/* Gives the operation's sequence a slot. */
recurd_status residency_load(struct cache_op *op);

/* Makes sure that the snapshot which the sequence stands on can be believed. */
recurd_status residency_settle(struct cache_op *op);

/* Makes sure that a snapshot is in some memory, unless it is blank or turns out to be lost. */
recurd_status residency_raise(struct cache_op *op, struct snapshot *snapshot, enum effort effort);

/* Makes sure that a snapshot from before a restart has been read, or has turned out to be lost. */
recurd_status residency_verify(struct cache_op *op, struct snapshot *snapshot);

/*
 * Gives a new checkpoint's snapshot its first copy, in any tier, from the request's two spans. The
 * first span comes from the request's source, if it has one. The room must have been promised.
 */
recurd_status residency_assemble(struct cache_op *op, struct checkpoint *checkpoint,
                                 struct io_request request);

/*
 * Gives a new page its first copy, in any tier. Its room must have been promised. A page that is
 * `likely_read` evicts for room in memory; any other goes to the disk unless memory is free.
 */
recurd_status residency_fill_page(struct cache_op *op, struct snapshot *page, const void *data,
                                  bool likely_read);

/* Memory for what a caller puts, whose room has been promised. */
recurd_status residency_take_memory(struct cache_op *op, const struct snapshot *snapshot,
                                    struct place *place);

#endif

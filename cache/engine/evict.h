/*
 * Finding room in a tier. What was used least recently moves down, or is simply dropped if a lower
 * tier has it already. When no tier can take it, the checkpoint that is worth least is evicted.
 *
 * These are for the steps of an operation. They return CACHE_WAIT while room is being made.
 */
#ifndef CACHE_ENGINE_EVICT_H
#define CACHE_ENGINE_EVICT_H

#include "cache/engine/cache_op.h"

/* In the memory of the device or the host. `keep` is NULL, or a snapshot that must stay where it
 * is.
 */
recurd_status evict_and_take(struct cache_op *op, enum tier tier, size_t bytes,
                             const struct snapshot *keep, struct place *place);

/* For a snapshot, in either: on the device if it has room to spare, and else preferably on the
 * host.
 */
recurd_status evict_and_take_memory(struct cache_op *op, const struct snapshot *snapshot,
                                    const struct snapshot *keep, struct place *place);

/* Makes sure that a file of the snapshot would be within the disk's budget. */
recurd_status evict_from_disk(struct cache_op *op, const struct snapshot *snapshot,
                              const struct snapshot *keep);
bool disk_has_room(const struct cache *cache, const struct snapshot *snapshot);

/* Starts to copy a snapshot to a place that was taken for it. */
recurd_status tier_copy(struct cache_op *op, struct snapshot *snapshot, struct place place);

/*
 * Starts to write a file of the request's source, or of its target from its spans. The header
 * describes `move.described` if that is set. The file is scratch, but synced if asked.
 */
recurd_status tier_write(struct cache_op *op, struct io_request request,
                         const struct sequence *owner, bool synced);

/* The same for a spill. */
recurd_status tier_spill(struct cache_op *op, struct snapshot *snapshot);

/*
 * Starts to give a new checkpoint's snapshot its first copy, in any tier, from the request's two
 * spans. The first comes from the request's source, if it has one.
 */
recurd_status tier_assemble(struct cache_op *op, struct checkpoint *checkpoint,
                            struct io_request request);

/* Makes sure that a snapshot is in some memory, unless it is blank or turns out to be lost. */
recurd_status tier_load(struct cache_op *op, struct snapshot *snapshot);

/* Makes sure that a snapshot from before a restart has been read, or has turned out to be lost. */
recurd_status tier_verify(struct cache_op *op, struct snapshot *snapshot);

#endif

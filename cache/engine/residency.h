/*
 * Brings a sequence into a slot when work needs it, and takes it out again.
 *
 * Leaving costs nothing: the slot itself becomes a snapshot, which is the sequence's backing
 * snapshot. That is also how a checkpoint is made. The next write copies the backing snapshot into
 * a new slot, or takes over its room if nobody else needs it there. Loop thread only.
 */
#ifndef CACHE_ENGINE_RESIDENCY_H
#define CACHE_ENGINE_RESIDENCY_H

#include "cache/engine/cache_op.h"

/*
 * For work whose ticket is being served. RECURD_OK if it may use the layer's part of the slot until
 * it returns the ticket, or notes an advance. After CACHE_WAIT, cache_pump() must be called. After
 * a failure, the work must end without touching the slot.
 */
recurd_status residency_ready(struct cache *cache, struct sequence *sequence, int32_t layer,
                              struct error *error);

/* A layer in the slot has taken in tokens; or has been given a state. */
void residency_note_advance(struct cache *cache, struct sequence *sequence, int32_t layer,
                            int32_t tokens);
void residency_note_set(struct cache *cache, struct sequence *sequence);

/* The rest is for operations. */

/* Starts to bring it in, without a turn. Nobody is told the outcome, but what waits for it fails.
 */
void residency_page_in(struct cache *cache, struct sequence *sequence);

bool residency_may_seal(const struct sequence *sequence);

/* Afterwards the sequence is not resident, and has a backing snapshot. */
recurd_status residency_seal(struct cache *cache, struct sequence *sequence, struct error *error);

/* Has a busy sequence give up its slot after the work that it has now. False if none can. */
bool residency_ask_to_yield(struct cache *cache);

/* Ends its history at `last`, or at the start. The state directory then owes a sweep, if it has any
 * file. */
void residency_abandon_after(struct cache *cache, struct sequence *sequence,
                             const struct checkpoint *last);

/* Puts it at one of its checkpoints, or at the start, sound and without drafts of its own. */
void residency_reset(struct cache *cache, struct sequence *sequence, struct checkpoint *checkpoint);

/* Steps. The first makes sure that the backing snapshot can be believed, and falls back if it is
 * lost. */
recurd_status residency_settle(struct cache_op *op);
recurd_status residency_load(struct cache_op *op);

#endif

/*
 * Finds room in a tier, for the steps of an operation. What was used least recently moves down, or
 * is simply dropped if a lower tier has it already. When no tier can take it, the checkpoint that
 * is worth least is evicted. A function returns CACHE_WAIT while room is being made, and
 * RECURD_FULL when its effort allows no further way.
 *
 * `keep` is always NULL, or a snapshot that must stay where it is.
 */
#ifndef CACHE_ENGINE_EVICT_H
#define CACHE_ENGINE_EVICT_H

#include "cache/engine/cache_op.h"

/* How far an operation may go for its room. Each includes those before it. */
enum effort {
    EFFORT_MOVE,  /* loses nothing */
    EFFORT_EVICT, /* evicts checkpoints that were promised nothing, and outdated automatic saves */

    /*
     * For room that the ledger has promised. It gives up any automatic save, moves pinned sequences
     * out of the way, and at last puts a state that no gap holds into the overflow.
     */
    EFFORT_PROMISED
};

/* In the memory of the device or the host. */
recurd_status evict_and_take(struct cache_op *op, enum tier tier, size_t bytes,
                             const struct snapshot *keep, enum effort effort, struct place *place);

/* For a snapshot: on the device if that has room to spare, and otherwise first on the host. */
recurd_status evict_and_take_memory(struct cache_op *op, const struct snapshot *snapshot,
                                    const struct snapshot *keep, enum effort effort,
                                    struct place *place);

/* Takes room that is free, first on the host, unless an older operation waits for room. */
bool evict_take_free(struct cache *cache, const struct snapshot *snapshot, struct place *place);

/* For what a caller puts: in whichever memory is free, or else has been idle the longer. */
recurd_status evict_and_take_idlest(struct cache_op *op, const struct snapshot *snapshot,
                                    struct place *place);

/* For a copy that is only nice to have. It drops older copies of what is on the disk, no more. */
bool evict_and_take_at_once(struct cache_op *op, const struct snapshot *snapshot,
                            struct place *place);

/* Whether evict_and_take() would find `bytes` on the host, gaps aside. It changes nothing. */
bool evict_can_free_host(struct cache_op *op, size_t bytes, const struct snapshot *keep);

/*
 * Evicts until the state directory would stay within `limit` with `bytes` more, and reserves those
 * for the operation. If that cannot be done, it returns false and has changed nothing.
 */
bool evict_reserve_disk(struct cache_op *op, size_t bytes, size_t limit,
                        const struct snapshot *keep, enum effort effort);

/* A step before the write: waits until the files that gave way have been removed. */
recurd_status evict_await_disk(struct cache_op *op);

/* For a file outside the budget. Returns whether a sweep must come first, to free its room. */
bool evict_for_real_space(struct cache_op *op, size_t bytes);

/* Evicts checkpoints until their token ids are within the budget, as far as it can. */
void evict_tokens(struct cache *cache);

#endif

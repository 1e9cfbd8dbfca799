/*
 * Chooses what gives way when room is needed, in memory or on the disk: of the snapshots that have
 * been unused longest, the one that is worth least. Nothing here waits or fails.
 */
#ifndef CACHE_ENGINE_VICTIM_H
#define CACHE_ENGINE_VICTIM_H

#include "cache/engine/cache_op.h"

enum {
    VICTIM_CANDIDATES = 64
};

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

/* One search for room. */
struct search {
    struct cache *cache;
    struct cache_op *op;
    enum tier tier;
    const struct snapshot *keep; /* NULL, or must stay where it is */
    enum effort effort;
};

typedef bool victim_test_fn(const struct search *search, const struct snapshot *snapshot);

bool victim_may_move(const struct search *search, const struct snapshot *snapshot);

/* Of the first `candidates` on a list that are eligible, the one worth least; or NULL. */
struct snapshot *victim_pick(const struct search *search, enum snapshot_list list,
                             victim_test_fn *is_eligible, int32_t candidates);

/* Drops the checkpoints of one evictable snapshot. Returns false if none is eligible. */
bool victim_evict(const struct search *search, victim_test_fn *is_eligible);

/* Evicts checkpoints until their token ids are within the budget, as far as it can. */
void victim_evict_tokens(struct cache *cache);

#endif

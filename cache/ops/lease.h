/*
 * A lease is an attached caller's sole right to write a slot. The sequence cannot be deleted while
 * it lasts, so the slot is never reused under the holder. Loop thread only.
 */
#ifndef CACHE_OPS_LEASE_H
#define CACHE_OPS_LEASE_H

#include "cache/cache.h"

/* From here on, other changes are refused. Those accepted before still run. */
void lease_ask(struct cache *cache, struct sequence *sequence, uint64_t holder);

/* In its turn, with the sequence in its slot: from here on, the holder may write that. */
void lease_grant(struct cache *cache, struct sequence *sequence);

/* Takes what the kernels have recorded in the slot, one entry for each layer. */
void lease_observe(struct sequence *sequence, const struct advance_progress *progress);

/* Ends a lease under which nothing was written. */
void lease_cancel(struct cache *cache, struct sequence *sequence);

/* Ends a lease as one change to each layer; or, with NULL for `progress`, loses the sequence. */
void lease_end(struct cache *cache, struct sequence *sequence,
               const struct advance_progress *progress);

bool lease_any_of(const struct cache *cache, uint64_t holder);

/*
 * The holder has ended. What it held falls back to its last checkpoint, or else is lost, and the
 * number of those is returned. A lease that is being granted or returned is left to that request.
 */
int64_t lease_forfeit_all(struct cache *cache, uint64_t holder);

#endif

/*
 * Finds room in the state directory. Files that only repeat what memory holds go first, then
 * evictable checkpoints with the pages that only they need, then automatic saves. What could go is
 * added up before anything does, so a failure changes nothing.
 *
 * `keep` is always NULL, or a snapshot that must stay where it is.
 */
#ifndef CACHE_ENGINE_EVICT_DISK_H
#define CACHE_ENGINE_EVICT_DISK_H

#include "cache/engine/victim.h"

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

/* For evict.c: whether the disk may be asked at all; and whether it could take this snapshot. */
bool evict_can_spill(const struct search *search);
bool evict_can_take(const struct search *search, const struct snapshot *snapshot);

/* One step towards a file for the snapshot: CACHE_WAIT, or RECURD_FULL. */
recurd_status evict_spill(const struct search *search, struct snapshot *snapshot);

#endif

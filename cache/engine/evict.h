/*
 * Finds room in memory, for the steps of an operation. What was used least recently moves down, or
 * is simply dropped if a lower tier has it already. When no tier can take it, the checkpoint that
 * is worth least is evicted. A function returns CACHE_WAIT while room is being made, and
 * RECURD_FULL when its effort allows no further way.
 *
 * `keep` is always NULL, or a snapshot that must stay where it is.
 */
#ifndef CACHE_ENGINE_EVICT_H
#define CACHE_ENGINE_EVICT_H

#include "cache/engine/evict_disk.h"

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

#endif

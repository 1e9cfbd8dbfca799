/*
 * The tiers, and room in those that are memory. Taking room fails if none is free at that moment;
 * engine/evict.h makes room. Loop thread only.
 */
#ifndef CACHE_MEMORY_PLACE_H
#define CACHE_MEMORY_PLACE_H

#include "cache/objects/core.h"

enum tier {
    TIER_DEVICE,
    TIER_HOST,
    TIER_DISK,
    TIER_NONE
};

/* Room in the memory of the device or the host. Only the device's has a slot index. */
struct place {
    enum tier tier;
    struct slot slot;
    char *overflow; /* NULL, or ordinary memory that stands in for the host tier's */
};

/* These take room that is free now, or return false. */
bool place_take(struct cache *cache, enum tier tier, size_t bytes, struct place *place);
bool place_take_overflow(struct cache *cache, size_t bytes, struct place *place);
void place_release(struct cache *cache, struct place place);
char *place_address(const struct cache *cache, struct place place);

/* "device", "host", "disk" or "none" */
const char *tier_name(enum tier tier);

#endif

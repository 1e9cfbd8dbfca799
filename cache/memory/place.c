#include "cache/memory/place.h"

#include "protocol/base/size.h"

#include <stdlib.h>

bool place_take(struct cache *cache, enum tier tier, size_t bytes, struct place *place)
{
    *place = (struct place){tier};
    bytes = size_round_up(bytes, POOL_ALIGNMENT);
    return tier == TIER_DEVICE ? pool_take(&cache->pool, bytes, &place->slot)
                               : host_take(&cache->host, bytes, &place->slot.extent);
}

bool place_take_overflow(struct cache *cache, size_t bytes, struct place *place)
{
    if (cache->ledger.overflow_bytes + bytes > cache->config.overflow_bytes)
        return false;
    *place = (struct place){TIER_HOST, {.extent.bytes = bytes}, malloc(bytes)};
    cache->ledger.overflow_bytes += place->overflow ? bytes : 0;
    return place->overflow != NULL;
}

void place_release(struct cache *cache, struct place place)
{
    if (place.overflow)
        cache->ledger.overflow_bytes -= place.slot.extent.bytes;
    else if (place.tier == TIER_DEVICE)
        pool_release(&cache->pool, &place.slot);
    else
        host_give_back(&cache->host, place.slot.extent);
    free(place.overflow);
}

char *place_address(const struct cache *cache, struct place place)
{
    char *base = place.tier == TIER_DEVICE ? cache->pool.base : cache->host.base;
    return place.overflow ? place.overflow : base + place.slot.extent.offset;
}

const char *tier_name(enum tier tier)
{
    static const char *const names[] = {"device", "host", "disk", "none"};
    return names[tier];
}

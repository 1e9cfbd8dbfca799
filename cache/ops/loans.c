/*
 * Lends a caller the parts that lie in the host tier, which it has mapped and copies from itself.
 *
 * A loan keeps nothing in its place, so a caller that stalls holds up no one. Instead the caller
 * asks afterwards whether all has stayed, and fetches the usual way if it has not.
 */
#include "cache/cache.h"

static bool locate(const struct snapshot *snapshot, struct extent *loan)
{
    const struct place *place = &snapshot->places[TIER_HOST];
    *loan = (struct extent){place->slot.extent.offset, snapshot_bare_bytes(snapshot)};
    return snapshot->in_memory[TIER_HOST] && !place->overflow && !snapshot_is_lost(snapshot);
}

bool cache_lend_part(struct cache *cache, struct hold *hold, const struct snapshot *state,
                     const struct cache_part *part, struct extent *loans)
{
    if (!cache->host.is_shared || (part->state && !locate(state, loans)))
        return false;
    size_t index = paging_count(&state->paging, (size_t)state->positions[0]);
    for (const struct snapshot *page = state->below; part->count > 0 && index-- > part->first;
         page = page->below)
        if (index < part->first + part->count &&
            !locate(page, &loans[part->state + index - part->first]))
            return false;

    if (!hold->has_lent)
        hold->lent_at = cache->host_drops;
    hold->has_lent = true;
    cache->counters.prefix_hits += part->state;
    cache->counters.prefix_tokens += part->state ? state->positions[0] : 0;
    for (size_t i = 0; i < part->state + part->count; i++)
        cache->counters.fetched_bytes += (int64_t)loans[i].bytes;
    return true;
}

bool cache_loans_stayed(const struct hold *hold)
{
    for (size_t rank = 0; hold->has_lent && rank < hold->count; rank++)
        FOR_EACH_IN_CHAIN (each, hold->held[rank])
            if (each->left_host > hold->lent_at)
                return false;
    return true;
}

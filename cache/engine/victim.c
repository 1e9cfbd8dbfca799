#include "cache/engine/victim.h"

/* With the pages that would go with it. */
static size_t own_bytes(const struct snapshot *snapshot)
{
    size_t bytes = snapshot->bytes;
    FOR_EACH_PAGE (page, snapshot) {
        if (snapshot->page || page->references > 1)
            break;
        bytes += page->bytes;
    }
    return bytes;
}

/* What it would cost to recompute, for each byte that it takes and each second unused. */
static double worth(const struct cache *cache, const struct snapshot *snapshot)
{
    const double idle_s = 1 + (double)(cache->now_ms - snapshot->used_ms) / 1000;
    return (double)(snapshot->cost + 1) / (double)own_bytes(snapshot) / idle_s;
}

struct snapshot *victim_pick(const struct search *search, enum snapshot_list list,
                             victim_test_fn *is_eligible, int32_t candidates)
{
    struct snapshot *least = NULL;
    double least_worth = 0;
    for (struct snapshot *each = TAILQ_FIRST(&search->cache->snapshots[list]);
         each && candidates > 0; each = TAILQ_NEXT(each, links[list])) {
        if (!is_eligible(search, each))
            continue;
        candidates--;
        const double its_worth = worth(search->cache, each);
        if (!least || its_worth < least_worth) {
            least = each;
            least_worth = its_worth;
        }
    }
    return least;
}

bool victim_may_move(const struct search *search, const struct snapshot *snapshot)
{
    return snapshot != search->keep && snapshot->busy == 0;
}

bool victim_evict(const struct search *search, victim_test_fn *is_eligible)
{
    struct snapshot *victim =
        victim_pick(search, SNAPSHOTS_EVICTABLE, is_eligible, VICTIM_CANDIDATES);
    if (!victim)
        return false;
    search->cache->counters.evictions++;
    checkpoint_drop_all_of(search->cache, victim);
    return true;
}

static bool has_tokens(const struct search *search, const struct snapshot *snapshot)
{
    (void)search;
    return snapshot->has_tokens;
}

void victim_evict_tokens(struct cache *cache)
{
    while (cache->ledger.token_bytes > cache->config.token_bytes &&
           victim_evict(&(struct search){cache}, has_tokens)) {
    }
}

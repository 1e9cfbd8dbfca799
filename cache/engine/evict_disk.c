#include "cache/engine/evict_disk.h"

#include "cache/engine/copy.h"
#include "cache/engine/sweep.h"
#include "cache/objects/ledger.h"

/* Whether each sequence that has the snapshot as a save has a later save, or is about to. */
static bool is_outdated(const struct search *search, const struct snapshot *snapshot)
{
    const struct sequence *shedding = search->op->sheds_own_save ? search->op->sequence : NULL;
    const struct checkpoint *each = NULL;
    LIST_FOREACH (each, &snapshot->checkpoints, snapshot_link)
        if (each->saved && each->owner != shedding && each == checkpoint_latest_save(each->owner))
            return false;
    return true;
}

static bool may_lose_files(const struct search *search, const struct snapshot *snapshot)
{
    if (!victim_may_move(search, snapshot) || snapshot->savers > 0)
        return false;
    if (!snapshot->is_on[SNAPSHOTS_AUTO_SAVED])
        return snapshot_is_in(snapshot, TIER_DISK) || snapshot_slowest_tier(snapshot) == TIER_DISK;
    return search->effort == EFFORT_PROMISED ||
           (snapshot->saves > 0 && is_outdated(search, snapshot));
}

/* A checkpoint that is not wholly in memory goes too, so that its pages' files can. */
static void drop_files(const struct search *search, struct snapshot *snapshot)
{
    struct cache *cache = search->cache;
    const struct checkpoint *each = NULL;
    LIST_FOREACH (each, &snapshot->checkpoints, snapshot_link)
        if (each->saved && each == checkpoint_latest_save(each->owner))
            cache_warn(cache,
                       "the disk is full, so sequence \"%.128s\" loses its automatic save at "
                       "position %lld",
                       each->owner->id, (long long)each->position);
    const bool goes = snapshot_slowest_tier(snapshot) == TIER_DISK && snapshot_is_unused(snapshot);
    cache->counters.evictions += goes;
    snapshot_retain(cache, snapshot);
    while (!LIST_EMPTY(&snapshot->files))
        checkpoint_discard_file(cache, LIST_FIRST(&snapshot->files), FILE_GONE);
    if (goes)
        checkpoint_drop_all_of(cache, snapshot);
    snapshot_release(cache, snapshot);
}

/* In the order in which they give way. No snapshot is on two of them. */
static const enum snapshot_list disk_lists[] = {SNAPSHOTS_SPARE_FILE, SNAPSHOTS_EVICTABLE_FILE,
                                                SNAPSHOTS_AUTO_SAVED};

/* Memory does not outlast a stop, so during one no file is spare. */
static size_t disk_list_count(const struct search *search)
{
    return search->effort == EFFORT_MOVE ? !search->cache->stopping
                                         : sizeof disk_lists / sizeof disk_lists[0];
}

/* How far the directory would be over `limit` with `bytes` more, after the next sweep. */
static size_t disk_shortfall(const struct cache *cache, size_t bytes, size_t limit)
{
    const size_t needed = cache->state_dir.used_bytes - cache->state_dir.discarded_bytes +
                          cache->ledger.reserved_disk_bytes + bytes;
    return needed > limit ? needed - limit : 0;
}

/*
 * The bytes of the pages' files that could go if this snapshot lost its own, as all that were
 * tallied before it have. Those are the pages that nothing needs any more, or only in memory.
 */
static size_t tally_chain(const struct cache *cache, const struct snapshot *snapshot, size_t chain)
{
    bool gone = snapshot_is_unused(snapshot);
    bool unsaved = snapshot->demand.saves;
    size_t bytes = 0;
    for (const struct snapshot *each = snapshot_chain(snapshot, chain); each && (gone || unsaved);
         each = each->below) {
        struct page_tally *tally = &each->page->tally;
        if (tally->round != cache->tallies)
            *tally =
                (struct page_tally){cache->tallies, .counted = each->is_on[SNAPSHOTS_SPARE_FILE]};
        gone = gone && ++tally->references == each->references;
        unsaved = unsaved && ++tally->saves == each->saves && each->savers == 0;
        const bool is_spare =
            unsaved && !each->busy && snapshot_tier(each, TIER_DEVICE) < TIER_DISK;
        if ((gone || is_spare) && !tally->counted)
            bytes += snapshot_disk_bytes(each);
        tally->counted |= gone || is_spare;
    }
    return bytes;
}

static size_t tally_files(const struct cache *cache, const struct snapshot *snapshot)
{
    size_t bytes = snapshot_disk_bytes(snapshot);
    for (size_t chain = 0; !snapshot->page && chain < snapshot_chain_count(snapshot); chain++)
        bytes += tally_chain(cache, snapshot, chain);
    return bytes;
}

/* Histories that were set aside give way last, and only to what was promised. */
static struct overtaken *next_overtaken(const struct search *search)
{
    return search->effort == EFFORT_PROMISED ? TAILQ_FIRST(&search->cache->state_dir.overtaken)
                                             : NULL;
}

/* It looks only as far as it must, so its cost follows the request and not the cache's size. */
static bool can_free_disk(const struct search *search, size_t bytes, size_t limit)
{
    const size_t shortfall = disk_shortfall(search->cache, bytes, limit);
    size_t found = 0;
    search->cache->tallies++;
    for (size_t i = 0; i < disk_list_count(search) && bytes <= limit; i++)
        for (const struct snapshot *each = TAILQ_FIRST(&search->cache->snapshots[disk_lists[i]]);
             each && found < shortfall; each = TAILQ_NEXT(each, links[disk_lists[i]]))
            if (may_lose_files(search, each))
                found += tally_files(search->cache, each);
    for (const struct overtaken *each = next_overtaken(search);
         each && found < shortfall && bytes <= limit; each = TAILQ_NEXT(each, link))
        found += each->file->bytes;
    return found >= shortfall;
}

static struct snapshot *pick_for_disk(const struct search *search)
{
    struct snapshot *victim = NULL;
    for (size_t i = 0; !victim && i < disk_list_count(search); i++)
        victim = victim_pick(search, disk_lists[i], may_lose_files, VICTIM_CANDIDATES);
    return victim;
}

static bool free_disk(struct search search, size_t bytes, size_t limit)
{
    if (!search.cache->config.has_state_dir || !can_free_disk(&search, bytes, limit))
        return false;
    const enum effort most = search.effort;
    for (search.effort = EFFORT_MOVE; search.effort <= most; search.effort++) {
        struct snapshot *victim = NULL;
        while (disk_shortfall(search.cache, bytes, limit) > 0 && (victim = pick_for_disk(&search)))
            drop_files(&search, victim);
    }
    search.effort = most;
    for (struct overtaken *oldest;
         disk_shortfall(search.cache, bytes, limit) > 0 && (oldest = next_overtaken(&search));) {
        cache_warn(search.cache, "the disk is full, so %s of sequence \"%.128s\" is removed",
                   state_dir_file_name(oldest->file->number, FILE_OVERTAKEN).text, oldest->id);
        state_dir_drop_overtaken(&search.cache->state_dir, oldest);
    }
    return true;
}

bool evict_reserve_disk(struct cache_op *op, size_t bytes, size_t limit,
                        const struct snapshot *keep, enum effort effort)
{
    if (!free_disk((struct search){op->cache, op, TIER_DISK, keep, effort}, bytes, limit))
        return false;
    op->disk_limit = limit;
    op->reserved_disk_bytes += bytes;
    op->cache->ledger.reserved_disk_bytes += bytes;
    return true;
}

bool evict_for_real_space(struct cache_op *op, size_t bytes)
{
    struct cache *cache = op->cache;
    ledger_measure_disk(cache);
    const size_t capacity = cache->ledger.disk_capacity_bytes;
    free_disk((struct search){cache, op, TIER_DISK, op->snapshot, EFFORT_EVICT}, bytes, capacity);
    return cache->state_dir.discarded_bytes > 0 && cache->state_dir.used_bytes + bytes > capacity;
}

recurd_status evict_await_disk(struct cache_op *op)
{
    const struct state_dir *state_dir = &op->cache->state_dir;
    if (state_dir->discarded_bytes == 0 ||
        state_dir->used_bytes + op->reserved_disk_bytes <= op->disk_limit)
        return RECURD_OK;
    return copy_then_repeat(sweep_names(op));
}

/* A disk that has twice refused a write that it seemed to have room for is not asked again. */
bool evict_can_spill(const struct search *search)
{
    return search->cache->config.has_state_dir && search->op->disk_refusals < 2;
}

/* Before EFFORT_PROMISED it evicts nothing, since evict.c chooses among all tiers. */
recurd_status evict_spill(const struct search *search, struct snapshot *snapshot)
{
    struct cache *cache = search->cache;
    const size_t bytes = snapshot_file_bytes(snapshot);
    ledger_measure_disk(cache);
    const size_t limit = ledger_disk_limit(cache);
    if (!evict_can_spill(search) ||
        (search->effort == EFFORT_PROMISED ? !free_disk(*search, bytes, limit)
                                           : disk_shortfall(cache, bytes, limit) > 0))
        return RECURD_FULL;
    if (cache->state_dir.discarded_bytes > 0 &&
        cache->state_dir.used_bytes + cache->ledger.reserved_disk_bytes + bytes > limit)
        return copy_then_repeat(sweep_names(search->op));
    return copy_then_repeat(copy_spill(search->op, snapshot));
}

bool evict_can_take(const struct search *search, const struct snapshot *snapshot)
{
    return evict_can_spill(search) &&
           can_free_disk(search, snapshot_file_bytes(snapshot), ledger_disk_limit(search->cache));
}

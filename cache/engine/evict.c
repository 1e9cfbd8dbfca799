#include "cache/engine/evict.h"

#include "cache/engine/residency.h"
#include "protocol/base/size.h"

enum {
    EVICTION_CANDIDATES = 64 /* the longest unreferenced; the least worth of them goes */
};

/* What it would cost to recompute, for each byte that it takes and each second unused. */
static double worth(const struct cache *cache, const struct snapshot *snapshot)
{
    const double idle_s = 1 + (double)(cache->now_ms - snapshot->used_ms) / 1000;
    return (double)(snapshot->cost + 1) / (double)snapshot->bytes / idle_s;
}

static bool evict(struct cache *cache, enum tier tier)
{
    struct snapshot *least = NULL;
    struct snapshot *snapshot = TAILQ_FIRST(&cache->evictable);
    for (int seen = 0; snapshot && seen < EVICTION_CANDIDATES;
         snapshot = TAILQ_NEXT(snapshot, evictable_link)) {
        if (snapshot->blank || (tier != TIER_NONE && !snapshot_is_in(snapshot, tier)))
            continue;
        seen++;
        if (!least || worth(cache, snapshot) < worth(cache, least))
            least = snapshot;
    }
    if (!least)
        return false;
    cache->counters.evictions++;
    checkpoint_drop_all_of(cache, least);
    return true;
}

static bool is_being_saved(const struct snapshot *snapshot)
{
    const struct checkpoint *checkpoint = LIST_FIRST(&snapshot->checkpoints);
    while (checkpoint && !checkpoint->saving)
        checkpoint = LIST_NEXT(checkpoint, snapshot_link);
    return checkpoint != NULL;
}

/* Frees room on the disk that holds what is in memory too. */
static bool drop_needless_file(struct cache *cache, const struct snapshot *keep)
{
    for (enum tier tier = TIER_DEVICE; tier < TIER_DISK; tier++) {
        struct snapshot *snapshot = NULL;
        TAILQ_FOREACH (snapshot, &cache->snapshots[tier], tier_links[tier]) {
            struct disk_file *disk_file =
                snapshot->busy || snapshot == keep ? NULL : LIST_FIRST(&snapshot->disk_files);
            while (disk_file && disk_file->wanted != FILE_SCRATCH)
                disk_file = LIST_NEXT(disk_file, snapshot_link);
            if (disk_file && !is_being_saved(snapshot)) {
                state_dir_discard(&cache->state_dir, disk_file, FILE_GONE);
                return true;
            }
        }
    }
    return false;
}

static bool is_needless(const struct snapshot *snapshot, enum tier tier)
{
    return snapshot_tier(snapshot, tier + 1) != TIER_NONE;
}

/* The same for memory, whatever the order of use. */
static bool drop_needless_copy(struct cache *cache, const struct snapshot *keep)
{
    struct sequence *sequence = NULL;
    TAILQ_FOREACH (sequence, &cache->residents, resident_link) {
        struct error never;
        if (sequence->clean_checkpoint && residency_may_seal(sequence))
            return residency_seal(cache, sequence, &never) == RECURD_OK;
    }
    for (enum tier tier = TIER_DEVICE; tier < TIER_DISK; tier++) {
        struct snapshot *snapshot = NULL;
        TAILQ_FOREACH (snapshot, &cache->snapshots[tier], tier_links[tier]) {
            if (snapshot != keep && !snapshot->busy && is_needless(snapshot, tier)) {
                snapshot_drop_copy(cache, snapshot, tier);
                return true;
            }
        }
    }
    return false;
}

static struct snapshot *oldest_snapshot(const struct cache *cache, enum tier tier,
                                        const struct snapshot *keep)
{
    struct snapshot *snapshot = TAILQ_FIRST(&cache->snapshots[tier]);
    while (snapshot && (snapshot == keep || snapshot->busy))
        snapshot = TAILQ_NEXT(snapshot, tier_links[tier]);
    return snapshot;
}

/* The functions from here to relieve_device() do one thing each, or return RECURD_FULL. */

static recurd_status await_move(recurd_status started)
{
    return started ? started : CACHE_WAIT;
}

static recurd_status push_to_disk(struct cache_op *op, struct snapshot *snapshot)
{
    if (!disk_has_room(op->cache, snapshot))
        return RECURD_FULL;
    return await_move(tier_spill(op, snapshot));
}

static recurd_status relieve_host(struct cache_op *op, const struct snapshot *keep)
{
    struct snapshot *snapshot = oldest_snapshot(op->cache, TIER_HOST, keep);
    if (!snapshot)
        return RECURD_FULL;
    if (!is_needless(snapshot, TIER_HOST))
        return push_to_disk(op, snapshot);
    snapshot_drop_copy(op->cache, snapshot, TIER_HOST);
    return RECURD_OK;
}

static recurd_status push_from_device(struct cache_op *op, struct snapshot *snapshot,
                                      const struct snapshot *keep)
{
    struct cache *cache = op->cache;
    struct place place;
    if (is_needless(snapshot, TIER_DEVICE)) {
        snapshot_drop_copy(cache, snapshot, TIER_DEVICE);
        return RECURD_OK;
    }
    if (place_take(cache, TIER_HOST, snapshot->bytes, &place)) {
        cache->counters.spills++;
        return await_move(tier_copy(op, snapshot, place));
    }
    const recurd_status status =
        snapshot->bytes <= cache->host.bytes ? relieve_host(op, keep) : RECURD_FULL;
    return status == RECURD_FULL ? push_to_disk(op, snapshot) : status;
}

static recurd_status relieve_device(struct cache_op *op, const struct snapshot *keep)
{
    struct cache *cache = op->cache;
    if (cache->host.bytes == 0 && !cache->state_dir.present)
        return RECURD_FULL;
    struct snapshot *snapshot = oldest_snapshot(cache, TIER_DEVICE, keep);
    struct sequence *sequence = TAILQ_FIRST(&cache->residents);
    while (sequence && !residency_may_seal(sequence))
        sequence = TAILQ_NEXT(sequence, resident_link);
    if (sequence && (!snapshot || sequence->used < snapshot->used))
        return residency_seal(cache, sequence, &op->error);
    if (snapshot)
        return push_from_device(op, snapshot, keep);
    return residency_ask_to_yield(cache) ? CACHE_WAIT : RECURD_FULL;
}

static bool awaits_removal(const struct cache *cache)
{
    const struct disk_file *disk_file = STAILQ_FIRST(&cache->state_dir.stale);
    while (disk_file && disk_file->wanted < FILE_DAMAGED)
        disk_file = STAILQ_NEXT(disk_file, stale_link);
    return disk_file != NULL;
}

/* No caller was promised one, and a clean stop may have written more than the budget. */
static bool drop_automatic_save(struct cache *cache)
{
    struct sequence *sequence = NULL;
    TAILQ_FOREACH (sequence, &cache->by_use, use_link) {
        struct checkpoint *each = NULL;
        TAILQ_FOREACH (each, &sequence->checkpoints, link) {
            if (each->saved == FILE_AUTO &&
                each->snapshot->references == each->snapshot->checkpoint_count) {
                cache_warn(cache,
                           "every tier is full, so sequence \"%.128s\" loses its automatic save at "
                           "position %lld",
                           sequence->id, (long long)each->position);
                checkpoint_drop(cache, each);
                return true;
            }
        }
    }
    return false;
}

/* When nothing can move down. Room that is on its way is better than an eviction. */
static recurd_status last_resort(struct cache_op *op, enum tier tier, size_t bytes,
                                 const struct snapshot *keep)
{
    struct cache *cache = op->cache;
    if (tier != TIER_DISK && drop_needless_copy(cache, keep))
        return RECURD_OK;
    if (cache->state_dir.in_sweep)
        return CACHE_WAIT;
    if (awaits_removal(cache))
        return await_move(state_dir_sweep(op));
    if (drop_needless_file(cache, keep) || evict(cache, tier == TIER_DISK ? TIER_DISK : TIER_NONE))
        return RECURD_OK;
    if (io_request_any_running(cache))
        return CACHE_WAIT;
    const bool for_work = tier == TIER_DEVICE && !keep && op->loads;
    return for_work && drop_automatic_save(cache) ? RECURD_OK
                                                  : budget_refuse(cache, bytes, &op->error);
}

/* A step that has several ways never goes back to one, since that could undo the next for ever. */
static unsigned way(enum tier tier, const struct snapshot *keep)
{
    return (keep ? 1U : 2U) << 2 * tier;
}

recurd_status evict_and_take(struct cache_op *op, enum tier tier, size_t bytes,
                             const struct snapshot *keep, struct place *place)
{
    struct cache *cache = op->cache;
    const size_t most = tier == TIER_DEVICE ? cache->pool.capacity_bytes : cache->host.bytes;
    if (size_round_up(bytes, POOL_ALIGNMENT) > most || op->dead_ends & way(tier, keep))
        return budget_refuse(cache, bytes, &op->error);
    if (cache->crowded)
        return CACHE_WAIT;
    recurd_status status = RECURD_OK;
    while (status == RECURD_OK && !place_take(cache, tier, bytes, place)) {
        status = tier == TIER_DEVICE ? relieve_device(op, keep) : relieve_host(op, keep);
        if (status == RECURD_FULL)
            status = last_resort(op, tier, bytes, keep);
    }
    cache->crowded = status == CACHE_WAIT;
    op->making_room = cache->crowded;
    op->dead_ends |= status == RECURD_FULL ? way(tier, keep) : 0;
    return status;
}

recurd_status evict_and_take_memory(struct cache_op *op, const struct snapshot *snapshot,
                                    const struct snapshot *keep, struct place *place)
{
    struct cache *cache = op->cache;
    const size_t bytes = snapshot_device_bytes(snapshot);
    if (!cache->crowded && place_take(cache, TIER_DEVICE, bytes, place))
        return RECURD_OK;
    const recurd_status status = evict_and_take(op, TIER_HOST, snapshot->bytes, keep, place);
    return status == RECURD_FULL ? evict_and_take(op, TIER_DEVICE, bytes, keep, place) : status;
}

bool disk_has_room(const struct cache *cache, const struct snapshot *snapshot)
{
    const struct state_dir *state_dir = &cache->state_dir;
    return state_dir->present &&
           state_dir->used_bytes + snapshot_file_bytes(snapshot) <= state_dir->budget_bytes;
}

recurd_status evict_from_disk(struct cache_op *op, const struct snapshot *snapshot,
                              const struct snapshot *keep)
{
    recurd_status status = RECURD_OK;
    while (status == RECURD_OK && !disk_has_room(op->cache, snapshot))
        status = op->dead_ends & way(TIER_DISK, keep)
                     ? budget_refuse(op->cache, snapshot->bytes, &op->error)
                     : last_resort(op, TIER_DISK, snapshot->bytes, keep);
    op->dead_ends |= status == RECURD_FULL ? way(TIER_DISK, keep) : 0;
    return status;
}

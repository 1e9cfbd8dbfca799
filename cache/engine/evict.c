#include "cache/engine/evict.h"

#include "cache/engine/residency.h"
#include "protocol/base/size.h"

enum {
    EVICTION_CANDIDATES = 64 /* the longest unreferenced; the least worth of them goes */
};

/* What it would cost to recompute, for each byte that it takes and each second unused. */
static double worth(const struct cache *cache, const struct image *image)
{
    const double idle_s = 1 + (double)(cache->now_ms - image->used_ms) / 1000;
    return (double)(image->cost + 1) / (double)image->bytes / idle_s;
}

static bool evict(struct cache *cache, enum tier tier)
{
    struct image *least = NULL;
    struct image *image = TAILQ_FIRST(&cache->evictable);
    for (int seen = 0; image && seen < EVICTION_CANDIDATES;
         image = TAILQ_NEXT(image, evictable_link)) {
        if (image->blank || (tier != TIER_NONE && !image_is_in(image, tier)))
            continue;
        seen++;
        if (!least || worth(cache, image) < worth(cache, least))
            least = image;
    }
    if (!least)
        return false;
    cache->counters.evictions++;
    checkpoint_drop_all_of(cache, least);
    return true;
}

static bool is_being_saved(const struct image *image)
{
    const struct checkpoint *checkpoint = LIST_FIRST(&image->checkpoints);
    while (checkpoint && !checkpoint->saving)
        checkpoint = LIST_NEXT(checkpoint, image_link);
    return checkpoint != NULL;
}

/* Frees room on the disk that holds what is in memory too. */
static bool drop_needless_file(struct cache *cache, const struct image *keep)
{
    for (enum tier tier = TIER_DEVICE; tier < TIER_DISK; tier++) {
        struct image *image = NULL;
        TAILQ_FOREACH (image, &cache->images[tier], tier_links[tier]) {
            struct record *record =
                image->busy || image == keep ? NULL : LIST_FIRST(&image->records);
            while (record && record->wanted != RECORD_SCRATCH)
                record = LIST_NEXT(record, image_link);
            if (record && !is_being_saved(image)) {
                folder_discard(&cache->folder, record, RECORD_GONE);
                return true;
            }
        }
    }
    return false;
}

static bool is_needless(const struct image *image, enum tier tier)
{
    return image_tier(image, tier + 1) != TIER_NONE;
}

/* The same for memory, whatever the order of use. */
static bool drop_needless_copy(struct cache *cache, const struct image *keep)
{
    struct sequence *sequence = NULL;
    TAILQ_FOREACH (sequence, &cache->residents, resident_link) {
        struct error never;
        if (sequence->mirror && residence_may_seal(sequence))
            return residence_seal(cache, sequence, &never) == RECURD_OK;
    }
    for (enum tier tier = TIER_DEVICE; tier < TIER_DISK; tier++) {
        struct image *image = NULL;
        TAILQ_FOREACH (image, &cache->images[tier], tier_links[tier]) {
            if (image != keep && !image->busy && is_needless(image, tier)) {
                image_drop_copy(cache, image, tier);
                return true;
            }
        }
    }
    return false;
}

static struct image *oldest_image(const struct cache *cache, enum tier tier,
                                  const struct image *keep)
{
    struct image *image = TAILQ_FIRST(&cache->images[tier]);
    while (image && (image == keep || image->busy))
        image = TAILQ_NEXT(image, tier_links[tier]);
    return image;
}

/* The functions from here to relieve_device() do one thing each, or return RECURD_FULL. */

static recurd_status await_move(recurd_status started)
{
    return started ? started : CACHE_WAIT;
}

static recurd_status push_to_disk(struct errand *errand, struct image *image)
{
    if (!room_is_on_disk(errand->cache, image))
        return RECURD_FULL;
    return await_move(room_spill(errand, image));
}

static recurd_status relieve_host(struct errand *errand, const struct image *keep)
{
    struct image *image = oldest_image(errand->cache, TIER_HOST, keep);
    if (!image)
        return RECURD_FULL;
    if (!is_needless(image, TIER_HOST))
        return push_to_disk(errand, image);
    image_drop_copy(errand->cache, image, TIER_HOST);
    return RECURD_OK;
}

static recurd_status push_from_device(struct errand *errand, struct image *image,
                                      const struct image *keep)
{
    struct cache *cache = errand->cache;
    struct place place;
    if (is_needless(image, TIER_DEVICE)) {
        image_drop_copy(cache, image, TIER_DEVICE);
        return RECURD_OK;
    }
    if (place_take(cache, TIER_HOST, image->bytes, &place)) {
        cache->counters.spills++;
        return await_move(room_copy(errand, image, place));
    }
    const recurd_status status =
        image->bytes <= cache->host.bytes ? relieve_host(errand, keep) : RECURD_FULL;
    return status == RECURD_FULL ? push_to_disk(errand, image) : status;
}

static recurd_status relieve_device(struct errand *errand, const struct image *keep)
{
    struct cache *cache = errand->cache;
    if (cache->host.bytes == 0 && !cache->folder.present)
        return RECURD_FULL;
    struct image *image = oldest_image(cache, TIER_DEVICE, keep);
    struct sequence *sequence = TAILQ_FIRST(&cache->residents);
    while (sequence && !residence_may_seal(sequence))
        sequence = TAILQ_NEXT(sequence, resident_link);
    if (sequence && (!image || sequence->used < image->used))
        return residence_seal(cache, sequence, &errand->error);
    if (image)
        return push_from_device(errand, image, keep);
    return residence_ask_to_yield(cache) ? CACHE_WAIT : RECURD_FULL;
}

static bool awaits_removal(const struct cache *cache)
{
    const struct record *record = STAILQ_FIRST(&cache->folder.stale);
    while (record && record->wanted < RECORD_DAMAGED)
        record = STAILQ_NEXT(record, stale_link);
    return record != NULL;
}

/* No caller was promised one, and a clean stop may have written more than the budget. */
static bool drop_automatic_save(struct cache *cache)
{
    struct sequence *sequence = NULL;
    TAILQ_FOREACH (sequence, &cache->by_use, use_link) {
        struct checkpoint *each = NULL;
        TAILQ_FOREACH (each, &sequence->checkpoints, link) {
            if (each->saved == RECORD_AUTO &&
                each->image->references == each->image->checkpoint_count) {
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
static recurd_status last_resort(struct errand *errand, enum tier tier, size_t bytes,
                                 const struct image *keep)
{
    struct cache *cache = errand->cache;
    if (tier != TIER_DISK && drop_needless_copy(cache, keep))
        return RECURD_OK;
    if (cache->folder.in_sweep)
        return CACHE_WAIT;
    if (awaits_removal(cache))
        return await_move(folder_sweep(errand));
    if (drop_needless_file(cache, keep) || evict(cache, tier == TIER_DISK ? TIER_DISK : TIER_NONE))
        return RECURD_OK;
    if (move_any_running(cache))
        return CACHE_WAIT;
    const bool for_work = tier == TIER_DEVICE && !keep && errand->loads;
    return for_work && drop_automatic_save(cache) ? RECURD_OK
                                                  : budget_refuse(cache, bytes, &errand->error);
}

/* A step that has several ways never goes back to one, since that could undo the next for ever. */
static unsigned way(enum tier tier, const struct image *keep)
{
    return (keep ? 1U : 2U) << 2 * tier;
}

recurd_status room_take(struct errand *errand, enum tier tier, size_t bytes,
                        const struct image *keep, struct place *place)
{
    struct cache *cache = errand->cache;
    const size_t most = tier == TIER_DEVICE ? cache->pool.capacity_bytes : cache->host.bytes;
    if (size_round_up(bytes, POOL_ALIGNMENT) > most || errand->dead_ends & way(tier, keep))
        return budget_refuse(cache, bytes, &errand->error);
    if (cache->crowded)
        return CACHE_WAIT;
    recurd_status status = RECURD_OK;
    while (status == RECURD_OK && !place_take(cache, tier, bytes, place)) {
        status = tier == TIER_DEVICE ? relieve_device(errand, keep) : relieve_host(errand, keep);
        if (status == RECURD_FULL)
            status = last_resort(errand, tier, bytes, keep);
    }
    cache->crowded = status == CACHE_WAIT;
    errand->making_room = cache->crowded;
    errand->dead_ends |= status == RECURD_FULL ? way(tier, keep) : 0;
    return status;
}

recurd_status room_take_memory(struct errand *errand, const struct image *image,
                               const struct image *keep, struct place *place)
{
    struct cache *cache = errand->cache;
    const size_t bytes = image_device_bytes(image);
    if (!cache->crowded && place_take(cache, TIER_DEVICE, bytes, place))
        return RECURD_OK;
    const recurd_status status = room_take(errand, TIER_HOST, image->bytes, keep, place);
    return status == RECURD_FULL ? room_take(errand, TIER_DEVICE, bytes, keep, place) : status;
}

bool room_is_on_disk(const struct cache *cache, const struct image *image)
{
    const struct folder *folder = &cache->folder;
    return folder->present && folder->used_bytes + image_file_bytes(image) <= folder->budget_bytes;
}

recurd_status room_make_on_disk(struct errand *errand, const struct image *image,
                                const struct image *keep)
{
    recurd_status status = RECURD_OK;
    while (status == RECURD_OK && !room_is_on_disk(errand->cache, image))
        status = errand->dead_ends & way(TIER_DISK, keep)
                     ? budget_refuse(errand->cache, image->bytes, &errand->error)
                     : last_resort(errand, TIER_DISK, image->bytes, keep);
    errand->dead_ends |= status == RECURD_FULL ? way(TIER_DISK, keep) : 0;
    return status;
}

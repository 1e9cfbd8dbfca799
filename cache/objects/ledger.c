#include "cache/objects/ledger.h"

#include "cache/cache.h"
#include "protocol/base/size.h"

#include <errno.h>
#include <string.h>

enum {
    LINK_BYTES = 2 * IO_ALIGNMENT, /* besides its token ids and drafts */
    MODEL_FRAME_BYTES = 32         /* of a model's file, besides its tenant and its definition */
};

size_t ledger_file_bytes(const struct model *model, size_t bytes)
{
    return size_round_up(model->header_bytes, IO_ALIGNMENT) + size_round_up(bytes, IO_ALIGNMENT);
}

size_t ledger_page_file_bytes(size_t bytes)
{
    return IO_ALIGNMENT + size_round_up(bytes, IO_ALIGNMENT);
}

static struct room room_in_some_tier(const struct cache *cache, struct room room)
{
    const bool fits_memory =
        room.bytes <= cache->host.bytes || room.device_bytes <= cache->pool.capacity_bytes;
    return fits_memory ? room : (struct room){.disk_bytes = room.file_bytes};
}

struct room ledger_room(const struct cache *cache, const struct model *model, size_t bytes,
                        size_t extra_bytes)
{
    const size_t aligned = size_round_up(bytes, POOL_ALIGNMENT);
    return room_in_some_tier(cache,
                             (struct room){aligned, model_snapshot_device_bytes(model, aligned),
                                           ledger_file_bytes(model, bytes + extra_bytes), 1});
}

struct room ledger_page_room(const struct cache *cache, size_t bytes, size_t extra_bytes)
{
    const size_t aligned = size_round_up(bytes, POOL_ALIGNMENT);
    return room_in_some_tier(
        cache, (struct room){aligned, aligned, ledger_page_file_bytes(bytes + extra_bytes), 1});
}

void ledger_add(struct room *total, struct room room)
{
    total->bytes += room.bytes;
    total->device_bytes += room.device_bytes;
    total->file_bytes += room.file_bytes;
    total->slots += room.slots;
    total->disk_bytes += room.disk_bytes;
}

void ledger_subtract(struct room *total, struct room room)
{
    ledger_add(total, (struct room){-room.bytes, -room.device_bytes, -room.file_bytes, -room.slots,
                                    -room.disk_bytes});
}

static size_t minus(size_t a, size_t b)
{
    return a > b ? a - b : 0;
}

static size_t device_bytes(const struct cache *cache)
{
    return minus(cache->pool.capacity_bytes, cache->pool.ceded_bytes);
}

/* A budget given as a share only grows: others' files lower the limit through the capacity. */
void ledger_measure_disk(struct cache *cache)
{
    struct ledger *ledger = &cache->ledger;
    if (!cache->config.has_state_dir || cache->queues[IO_THREAD_DISK].running > 0)
        return;
    ledger->disk_capacity_bytes = cache->io.free_bytes(cache->io.context) +
                                  cache->state_dir.used_bytes - cache->state_dir.unwritten_bytes;
    const size_t budget = cache->config.disk_bytes +
                          (size_t)(cache->config.disk_share * (double)ledger->disk_capacity_bytes);
    if (budget > ledger->disk_budget_bytes)
        ledger->disk_budget_bytes = budget;
}

size_t ledger_disk_limit(const struct cache *cache)
{
    return size_min(cache->ledger.disk_budget_bytes, cache->ledger.disk_capacity_bytes);
}

/* The sizes that the checks count in. */
struct scale {
    size_t smallest; /* of the states of the models in use */
    size_t largest;
    size_t model_file_bytes; /* of all models */
};

static struct scale measure_models(const struct cache *cache, const struct model *added)
{
    struct scale scale = {SIZE_MAX};
    const struct model *each = NULL;
    LIST_FOREACH (each, &cache->models, link) {
        const size_t file_bytes =
            MODEL_FRAME_BYTES + strlen(each->tenant) + each->definition.length;
        scale.model_file_bytes += MODEL_FILES * size_round_up(file_bytes, IO_ALIGNMENT);
        if (each->sequences == 0 && each != added)
            continue;
        scale.smallest = size_min(scale.smallest, each->slot_bytes);
        scale.largest = each->slot_bytes > scale.largest ? each->slot_bytes : scale.largest;
    }
    return scale;
}

/* How many of the largest states a tier holds, if all of `total` would take `taken` bytes in it. */
static size_t states_in(size_t tier_bytes, size_t taken, struct room total, struct scale scale)
{
    const double share = (double)tier_bytes / (double)taken;
    return (size_t)(share * (double)total.bytes / (double)scale.largest + 1e-9);
}

/*
 * Each tier counts in whole states of the largest model in use. One of those stays free below the
 * device: that is where a state goes while another takes its place.
 */
static bool fits_tiers(const struct cache *cache, struct room total, struct scale scale)
{
    const size_t slots = (size_t)cache->pool.slot_count;
    if (total.device_bytes <= device_bytes(cache) && (size_t)total.slots <= slots)
        return true;
    if (scale.largest == 0)
        return false;
    const size_t disk = minus(ledger_disk_limit(cache), total.disk_bytes + scale.model_file_bytes);
    const size_t below =
        cache->host.bytes / scale.largest + states_in(disk, total.file_bytes, total, scale);
    const size_t on_device =
        size_min(states_in(device_bytes(cache), total.device_bytes, total, scale) * scale.largest,
                 slots * scale.smallest);
    return below > 1 && total.bytes <= on_device + (below - 1) * scale.largest;
}

/* A clean stop may exceed the budget, but not the file system. Any state may need a link too. */
static bool fits_stop(const struct cache *cache, struct room total, struct scale scale)
{
    const struct ledger *ledger = &cache->ledger;
    const size_t link_bytes =
        (size_t)total.slots * LINK_BYTES + ledger->draft_bytes + ledger->token_bytes;
    return !cache->config.has_state_dir ||
           total.file_bytes + total.disk_bytes + scale.model_file_bytes + link_bytes <=
               ledger->disk_capacity_bytes;
}

recurd_status ledger_refuse(const struct cache *cache, size_t bytes, struct error *error)
{
    const struct pool *pool = &cache->pool;
    const struct room promised = cache->ledger.promised;
    if (cache->host.bytes > 0 || cache->config.has_state_dir)
        return error_set(error, RECURD_FULL,
                         "every tier is full: %s more is needed, but live states take %s and saves "
                         "%s; delete a sequence, or raise --device-memory, --host-memory or "
                         "--disk-space",
                         size_text(bytes).text, size_text(promised.bytes).text,
                         size_text(promised.disk_bytes).text);
    if (promised.slots >= pool->slot_count)
        return error_set(error, RECURD_FULL,
                         "the pool is full: all %d slots are taken; delete a sequence, give "
                         "--host-memory or --state-dir, or raise --max-sequences and "
                         "--device-memory",
                         pool->slot_count);
    const size_t free_bytes = minus(device_bytes(cache), promised.device_bytes);
    return error_set(error, RECURD_FULL,
                     "the pool is full: the sequence needs %s, and %s of %s is free%s; delete a "
                     "sequence, %sgive --host-memory or --state-dir, or raise --device-memory",
                     size_text(bytes).text, size_text(free_bytes).text,
                     size_text(pool->capacity_bytes).text,
                     free_bytes >= bytes ? ", but in smaller pieces" : "",
                     pool->ceded_bytes > 0 ? "free a device buffer, " : "");
}

static recurd_status refuse_real_space(const struct cache *cache, size_t bytes, struct error *error)
{
    return error_set(error, RECURD_FULL,
                     "the disk is full: %s more is needed, but saves and live states need the %s "
                     "that the state directory can have (%s); free some space, or delete sequences",
                     size_text(bytes).text, size_text(cache->ledger.disk_capacity_bytes).text,
                     strerror(ENOSPC));
}

recurd_status ledger_refuse_file(const struct cache *cache, size_t bytes, struct error *error)
{
    const struct ledger *ledger = &cache->ledger;
    if (!cache->config.has_state_dir)
        return ledger_refuse(cache, bytes, error);
    if (ledger->disk_capacity_bytes < ledger->disk_budget_bytes ||
        ledger->disk_capacity_bytes < cache->state_dir.used_bytes + IO_ALIGNMENT)
        return refuse_real_space(cache, bytes, error);
    return error_set(error, RECURD_FULL,
                     "the disk tier is full: the file needs %s, and of %s, saves take %s and live "
                     "states need the rest; delete a sequence, or raise --disk-space",
                     size_text(bytes).text, size_text(ledger->disk_budget_bytes).text,
                     size_text(ledger->promised.disk_bytes).text);
}

recurd_status ledger_check(struct cache *cache, const struct model *model, struct room wanted,
                           struct room freed, struct error *error)
{
    if (model_device_bytes(model) > device_bytes(cache))
        return error_set(error, RECURD_FULL,
                         "the pool is too small: the sequence needs %s, and the pool has %s; "
                         "%sraise --device-memory",
                         size_text(model_device_bytes(model)).text,
                         size_text(device_bytes(cache)).text,
                         cache->pool.ceded_bytes > 0 ? "free a device buffer, or " : "");
    return ledger_check_stored(cache, model, wanted, freed, error);
}

recurd_status ledger_check_stored(struct cache *cache, const struct model *model,
                                  struct room wanted, struct room freed, struct error *error)
{
    if (wanted.bytes <= freed.bytes && wanted.disk_bytes <= freed.disk_bytes)
        return RECURD_OK;
    ledger_measure_disk(cache);
    const struct scale scale = measure_models(cache, model);
    struct room total = cache->ledger.promised;
    ledger_add(&total, wanted);
    ledger_subtract(&total, freed);
    const bool is_file = wanted.disk_bytes > 0;
    if (is_file && (total.disk_bytes + scale.model_file_bytes > ledger_disk_limit(cache) ||
                    !fits_tiers(cache, total, scale)))
        return ledger_refuse_file(cache, wanted.disk_bytes, error);
    if (!fits_tiers(cache, total, scale))
        return ledger_refuse(cache, wanted.device_bytes, error);

    /* If others have taken the stop's room already, refusing a save would protect nothing. */
    if (fits_stop(cache, total, scale) ||
        (is_file && !fits_stop(cache, cache->ledger.promised, scale)))
        return RECURD_OK;
    return refuse_real_space(cache, wanted.file_bytes + wanted.disk_bytes, error);
}

recurd_status ledger_check_device(const struct cache *cache, size_t bytes, int64_t slots,
                                  struct error *error)
{
    const struct room fixed = cache->ledger.fixed;
    if (fixed.device_bytes + bytes <= device_bytes(cache) &&
        fixed.slots + slots <= cache->pool.slot_count)
        return RECURD_OK;
    return error_set(error, RECURD_FULL,
                     "the pool is full: %s is needed, but pins, leases and declared checkpoints "
                     "take %s of %s, and %lld of %d slots; end one, or raise --device-memory",
                     size_text(bytes).text, size_text(fixed.device_bytes).text,
                     size_text(device_bytes(cache)).text, (long long)fixed.slots,
                     cache->pool.slot_count);
}

recurd_status cache_cede(struct cache *cache, size_t bytes, struct error *error)
{
    if (pool_cede(&cache->pool, bytes, error))
        return error->status;
    const struct scale scale = measure_models(cache, NULL);
    if (scale.largest <= device_bytes(cache) && fits_tiers(cache, cache->ledger.promised, scale))
        return RECURD_OK;
    pool_regain(&cache->pool, bytes);
    return error_set(error, RECURD_FULL,
                     "the buffer needs %s, but that room is promised to sequences; delete one, or "
                     "raise --device-memory",
                     size_text(bytes).text);
}

void cache_regain(struct cache *cache, size_t bytes)
{
    pool_regain(&cache->pool, bytes);
}

#include "cache/memory/budget.h"

#include "cache/disk/model_file.h"
#include "protocol/base/size.h"

void budget_count(struct amount *tally, const struct model *model, size_t bytes, bool adds)
{
    bytes = size_round_up(bytes, POOL_ALIGNMENT);
    const size_t room = model_snapshot_device_bytes(model, bytes);
    tally->device_bytes = adds ? tally->device_bytes + room : tally->device_bytes - room;
    tally->bytes = adds ? tally->bytes + bytes : tally->bytes - bytes;
    tally->count += adds ? 1 : -1;
}

size_t budget_file_bytes(const struct model *model, size_t bytes)
{
    return size_round_up(model->header_bytes, IO_ALIGNMENT) + size_round_up(bytes, IO_ALIGNMENT);
}

static size_t minus(size_t a, size_t b)
{
    return a > b ? a - b : 0;
}

static size_t device_bytes(const struct cache *cache)
{
    return minus(cache->pool.capacity_bytes, cache->pool.ceded_bytes);
}

/* What `bytes` of a model's states take on the device. */
static size_t with_rings(const struct model *model, size_t bytes)
{
    return bytes + (size_t)((double)bytes / (double)model->slot_bytes * (double)model->ring_bytes);
}

/*
 * A state lies in one piece, so each tier counts in whole states of the largest model in use. One
 * of those stays free below the device: that is where a state goes while another takes its place.
 * On the device each counts with rings, in the largest proportion that a model in use has.
 */
static bool fits(const struct cache *cache, const struct model *model, struct amount promised,
                 size_t saved_bytes)
{
    const struct model *largest = model;
    const struct model *each = NULL;
    LIST_FOREACH (each, &cache->models, link)
        if (each->sequences > 0 && (!largest || each->slot_bytes > largest->slot_bytes))
            largest = each;
    if (!largest)
        return true;

    const size_t unit = largest->slot_bytes;
    size_t device_unit = model_device_bytes(largest);
    size_t disk_bytes =
        minus(cache->state_dir.budget_bytes, saved_bytes + cache->state_dir.saving_bytes);
    LIST_FOREACH (each, &cache->models, link) {
        const size_t overhead = budget_file_bytes(each, each->slot_bytes) - each->slot_bytes;
        disk_bytes =
            minus(disk_bytes, MODEL_FILES * size_round_up(model_file_bytes(each), IO_ALIGNMENT));
        if (each->slot_bytes < largest->slot_bytes)
            disk_bytes = minus(disk_bytes, (size_t)each->sequences * overhead);
        if ((each->sequences > 0 || each == model) && with_rings(each, unit) > device_unit)
            device_unit = with_rings(each, unit);
    }
    const size_t below = cache->host.bytes / unit + disk_bytes / budget_file_bytes(largest, unit);
    if (promised.device_bytes <= device_bytes(cache) && promised.count <= cache->pool.slot_count)
        return true;
    const size_t above =
        size_min(device_bytes(cache) / device_unit, (size_t)cache->pool.slot_count);
    return below > 1 && promised.bytes <= (above + below - 1) * unit;
}

recurd_status budget_refuse(const struct cache *cache, size_t bytes, struct error *error)
{
    const struct pool *pool = &cache->pool;
    const struct amount promised = cache->budget.promised;
    const size_t free_bytes = minus(device_bytes(cache), promised.device_bytes);
    if (cache->host.bytes > 0 || cache->state_dir.present)
        return error_set(error, RECURD_FULL,
                         "every tier is full: %s more is needed, but live states take %s and saves "
                         "%s; delete a sequence, or raise --device-memory, --host-memory or "
                         "--disk-space",
                         size_text(bytes).text, size_text(promised.bytes).text,
                         size_text(cache->state_dir.saved_bytes).text);
    if (promised.count >= pool->slot_count)
        return error_set(error, RECURD_FULL,
                         "the pool is full: all %d slots are taken; delete a sequence, give "
                         "--host-memory or --state-dir, or raise --max-sequences and "
                         "--device-memory",
                         pool->slot_count);
    return error_set(error, RECURD_FULL,
                     "the pool is full: the sequence needs %s, and %s of %s is free%s; delete a "
                     "sequence, %sgive --host-memory or --state-dir, or raise --device-memory",
                     size_text(bytes).text, size_text(free_bytes).text,
                     size_text(pool->capacity_bytes).text,
                     free_bytes >= bytes ? ", but in smaller pieces" : "",
                     pool->ceded_bytes > 0 ? "free a device buffer, " : "");
}

recurd_status budget_check(const struct cache *cache, const struct model *model, size_t bytes,
                           size_t freed, struct error *error)
{
    struct amount promised = cache->budget.promised;
    if (model_device_bytes(model) > device_bytes(cache))
        return error_set(
            error, RECURD_FULL,
            "the pool is too small: the sequence needs %s, and the pool has %s; %sraise "
            "--device-memory",
            size_text(model_device_bytes(model)).text, size_text(device_bytes(cache)).text,
            cache->pool.ceded_bytes > 0 ? "free a device buffer, or " : "");
    if (freed >= bytes)
        return RECURD_OK;
    if (freed > 0)
        budget_count(&promised, model, freed, false);
    budget_count(&promised, model, bytes, true);
    return fits(cache, model, promised, cache->state_dir.saved_bytes)
               ? RECURD_OK
               : budget_refuse(cache, model_snapshot_device_bytes(model, bytes), error);
}

recurd_status budget_check_save(const struct cache *cache, const struct model *model, size_t bytes,
                                struct error *error)
{
    const struct state_dir *state_dir = &cache->state_dir;
    const size_t saved_bytes = state_dir->saved_bytes + budget_file_bytes(model, bytes);
    if (saved_bytes <= state_dir->budget_bytes &&
        fits(cache, model, cache->budget.promised, saved_bytes))
        return RECURD_OK;
    return error_set(error, RECURD_FULL,
                     "the disk tier is full: the save needs %s, and of %s, saves take %s and live "
                     "states need the rest; delete a sequence, or raise --disk-space",
                     size_text(bytes).text, size_text(state_dir->budget_bytes).text,
                     size_text(state_dir->saved_bytes).text);
}

recurd_status budget_cede(struct cache *cache, size_t bytes, struct error *error)
{
    if (pool_cede(&cache->pool, bytes, error))
        return error->status;
    if (fits(cache, NULL, cache->budget.promised, cache->state_dir.saved_bytes))
        return RECURD_OK;
    pool_regain(&cache->pool, bytes);
    return error_set(error, RECURD_FULL,
                     "the buffer needs %s, but that room is promised to sequences; delete one, or "
                     "raise --device-memory",
                     size_text(bytes).text);
}

recurd_status budget_check_device(const struct cache *cache, size_t bytes, int64_t count,
                                  struct error *error)
{
    const struct amount fixed = cache->budget.fixed;
    if (fixed.device_bytes + bytes <= device_bytes(cache) &&
        fixed.count + count <= cache->pool.slot_count)
        return RECURD_OK;
    return error_set(error, RECURD_FULL,
                     "the pool is full: %s is needed, but pins, leases and declared checkpoints "
                     "take %s of %s, and %lld of %d slots; end one, or raise --device-memory",
                     size_text(bytes).text, size_text(fixed.device_bytes).text,
                     size_text(device_bytes(cache)).text, (long long)fixed.count,
                     cache->pool.slot_count);
}

recurd_status budget_check_reach(const struct cache *cache, const struct sequence *sequence,
                                 struct error *error)
{
    if (sequence->resident || sequence->fixed)
        return RECURD_OK;
    return budget_check_device(cache, model_device_bytes(sequence->model), 1, error);
}

void budget_note_fixed(struct cache *cache, struct sequence *sequence)
{
    const bool fixed = sequence->pinned || sequence->lease.phase != LEASE_NONE;
    if (fixed != sequence->fixed)
        budget_count(&cache->budget.fixed, sequence->model, sequence->model->slot_bytes, fixed);
    sequence->fixed = fixed;
}

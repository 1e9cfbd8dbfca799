#include "cache/cache.h"

#include "cache/engine/cache_op.h"
#include "cache/memory/rings.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

recurd_status cache_draw_bits(uint64_t *bits, struct error *error)
{
    if (getentropy(bits, sizeof *bits) != 0)
        return error_set(error, RECURD_UNSUPPORTED, "the system gives no random numbers: %s",
                         strerror(errno));
    *bits += *bits == 0;
    return RECURD_OK;
}

static void init_lists(struct cache *cache)
{
    TAILQ_INIT(&cache->by_use);
    TAILQ_INIT(&cache->residents);
    TAILQ_INIT(&cache->snapshots[TIER_DEVICE]);
    TAILQ_INIT(&cache->snapshots[TIER_HOST]);
    TAILQ_INIT(&cache->evictable);
    TAILQ_INIT(&cache->orphans);
    TAILQ_INIT(&cache->ops);
    TAILQ_INIT(&cache->unsaved);
    TAILQ_INIT(&cache->due);
    TAILQ_INIT(&cache->saving);
    STAILQ_INIT(&cache->io_requests[IO_THREAD_MEMORY]);
    STAILQ_INIT(&cache->io_requests[IO_THREAD_DISK]);
    STAILQ_INIT(&cache->state_dir.stale);
    STAILQ_INIT(&cache->state_dir.sweeping);
}

static recurd_status make_folding_rooms(struct cache *cache, struct error *error)
{
    const size_t bytes = cache_thread_count(&cache->config) * cache->config.fold_bytes;
    void *rooms = NULL;
    if (bytes > 0 && device_alloc(cache->device, DEVICE_MEMORY_LOCAL, bytes, &rooms, error))
        return error->status;
    cache->folding_rooms = rooms;
    return RECURD_OK;
}

recurd_status cache_init(struct cache *cache, struct device *device,
                         const struct cache_config *config, const struct cache_io *io,
                         struct error *error)
{
    *cache = (struct cache){.config = *config,
                            .io = *io,
                            .device = device,
                            .state_dir.present = config->has_state_dir,
                            .prefixes.hash_mask = UINT64_MAX,
                            .now_ms = io->now_ms(io->context)};
    init_lists(cache);
    receipt_book_init(&cache->receipts, CACHE_KEPT_REPLY_BYTES);
    const size_t staging_bytes = config->has_state_dir ? 2 * config->piece_bytes : 0;
    if (make_folding_rooms(cache, error) ||
        pool_init(&cache->pool, device, config->pool_bytes, config->max_slots, error) ||
        host_init(&cache->host, device, config->host_bytes, error) ||
        host_init(&cache->staging, device, staging_bytes, error) ||
        host_pin(&cache->staging, staging_bytes, error) || table_init(&cache->sequences, error) ||
        table_init(&cache->prefixes.table, error) || cache_draw_bits(&cache->prefixes.seed, error))
        return error->status;
    return cache_draw_bits(&cache->hash_seed, error);
}

static void drop_orphans(struct cache *cache, const struct model *model)
{
    for (struct checkpoint *each = TAILQ_FIRST(&cache->orphans), *next; each; each = next) {
        next = TAILQ_NEXT(each, link);
        if (each->snapshot->model == model)
            checkpoint_drop(cache, each);
    }
}

void cache_forget_model(struct cache *cache, struct model *model)
{
    drop_orphans(cache, model);
    for (size_t i = 0; i < MODEL_FILES; i++) {
        if (model->disk_files[i])
            state_dir_discard(&cache->state_dir, model->disk_files[i], FILE_GONE);
        model->disk_files[i] = NULL;
    }
    model->undefined = true;
    cache->state_dir.pending_deletes = cache->state_dir.present;
    LIST_REMOVE(model, link);
    cache->model_count--;
    model_release(model);
}

/* No sweep follows, so the files stay. */
void cache_destroy(struct cache *cache)
{
    cache_op_discard_all(cache);
    for (int32_t number = 0; number < cache->number_count; number++) {
        struct sequence *sequence = cache->by_number[number];
        if (!sequence)
            continue;
        sequence->tickets_out = 0;
        sequence->ops = 1;
        cache_delete(cache, sequence);
        sequence->ops = 0;
        cache_reap(cache, sequence);
    }
    for (struct model *model = LIST_FIRST(&cache->models), *next; model; model = next) {
        next = LIST_NEXT(model, link);
        cache_forget_model(cache, model);
    }
    state_dir_destroy(&cache->state_dir);
    free((void *)cache->by_number);
    free(cache->free_numbers);
    table_destroy(&cache->sequences);
    table_destroy(&cache->prefixes.table);
    host_destroy(&cache->staging);
    host_destroy(&cache->host);
    pool_destroy(&cache->pool);
    if (cache->folding_rooms)
        device_free(cache->device, DEVICE_MEMORY_LOCAL, cache->folding_rooms);
}

recurd_status cache_find_model(const struct cache *cache, const char *tenant, const char *name,
                               struct model **model, struct error *error)
{
    for (*model = LIST_FIRST(&cache->models); *model; *model = LIST_NEXT(*model, link))
        if (strcmp((*model)->name, name) == 0 && strcmp((*model)->tenant, tenant) == 0)
            return RECURD_OK;
    error_set(error, RECURD_NOT_FOUND, "there is no model \"%.128s\"; define it first", name);
    return RECURD_NOT_FOUND;
}

recurd_status cache_define(struct cache *cache, struct model *model, struct model **defined,
                           struct error *error)
{
    struct error absent;
    recurd_status status = RECURD_OK;
    if (cache_find_model(cache, model->tenant, model->name, defined, &absent) == RECURD_OK) {
        status = model_check_same(*defined, model, error);
    } else if (cache->model_count == CACHE_MAX_MODELS) {
        status = error_set(error, RECURD_FULL, "%d models are defined already; undefine one",
                           CACHE_MAX_MODELS);
    } else {
        rings_lay_out(cache, model);
        LIST_INSERT_HEAD(&cache->models, model, link);
        model->instance = ++cache->definitions;
        cache->model_count++;
        *defined = model;
        return RECURD_OK;
    }
    model_release(model);
    return status;
}

uint64_t cache_next_serial(struct cache *cache)
{
    const uint64_t date = (uint64_t)cache->io.date_us(cache->io.context);
    cache->latest_serial = date > cache->latest_serial ? date : cache->latest_serial + 1;
    return cache->latest_serial;
}

void cache_warn(struct cache *cache, const char *format, ...)
{
    char message[2 * ERROR_MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    cache->io.warn(cache->io.context, message);
}

struct advance_states cache_states(const struct cache *cache, const struct model_layer *layer)
{
    char *base = cache->pool.base;
    struct advance_states states = {
        .progress = (struct advance_progress *)(base + layer->progress_offset),
        .slot_offsets = (const int64_t *)base,
        .slot_count = cache->pool.slot_count,
        .ring = layer->ring_bytes > 0 ? base + layer->ring_offset : NULL,
    };
    advance_point_at_block(&states, &layer->shape, base + layer->state_offset);
    return states;
}

/* Makes and destroys a cache. Making it fails if the memory of a tier cannot be reserved. */
#include "cache/engine/cache_op.h"
#include "cache/objects/registry.h"

#include <stdlib.h>

static void init_lists(struct cache *cache)
{
    struct sequence_list *const lists[] = {&cache->by_use,
                                           &cache->residents,
                                           &cache->fixed_residents,
                                           &cache->clean_residents,
                                           &cache->displaced,
                                           &cache->unsaved,
                                           &cache->due,
                                           &cache->ripe,
                                           &cache->overdue,
                                           &cache->saving,
                                           &cache->by_write,
                                           &cache->temporaries,
                                           &cache->remote.owed};
    for (size_t i = 0; i < sizeof lists / sizeof lists[0]; i++)
        TAILQ_INIT(lists[i]);
    for (size_t i = 0; i < SNAPSHOT_LISTS; i++)
        TAILQ_INIT(&cache->snapshots[i]);
    for (size_t i = 0; i < IO_THREAD_COUNT; i++)
        TAILQ_INIT(&cache->queues[i].waiting);
    TAILQ_INIT(&cache->orphans);
    TAILQ_INIT(&cache->unwritten);
    TAILQ_INIT(&cache->ops);
    TAILQ_INIT(&cache->remote.ops);
    TAILQ_INIT(&cache->state_dir.overtaken);
    STAILQ_INIT(&cache->state_dir.stale);
    STAILQ_INIT(&cache->state_dir.sweeping);
}

static recurd_status make_folding_rooms(struct cache *cache, struct error *error)
{
    const size_t bytes = cache_folding_workers(&cache->config) * cache->config.fold_bytes;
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
                            .prefixes.hash_mask = UINT64_MAX,
                            .now_ms = io->now_ms(io->context)};
    init_lists(cache);
    receipt_book_init(&cache->receipts, CACHE_KEPT_REPLY_BYTES);
    const size_t staging_bytes =
        config->has_state_dir ? cache_staging_offset(config, 1 + IO_READERS) : 0;
    if (make_folding_rooms(cache, error) ||
        pool_init(&cache->pool, device, config->pool_bytes, config->max_slots, error) ||
        host_init(&cache->host, device, config->host_bytes, config->lends_host, error) ||
        host_init(&cache->staging, device, staging_bytes, false, error) ||
        host_pin(&cache->staging, (struct extent){0, staging_bytes}, error) ||
        table_init(&cache->sequences, error) || table_init(&cache->prefixes.table, error) ||
        table_init(&cache->prefixes.anchors, error) || table_init(&cache->pages, error) ||
        table_init(&cache->remote.locks, error) || cache_draw_bits(&cache->prefixes.seed, error))
        return error->status;
    return cache_draw_bits(&cache->hash_seed, error);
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
        registry_reap(cache, sequence);
    }
    for (struct model *model = LIST_FIRST(&cache->models), *next; model; model = next) {
        next = LIST_NEXT(model, link);
        registry_forget_model(cache, model);
    }
    state_dir_erase_overtaken(&cache->state_dir, &(struct cache_filter){0}, NULL);
    for (struct disk_file *file = STAILQ_FIRST(&cache->state_dir.stale), *next; file; file = next) {
        next = STAILQ_NEXT(file, stale_link);
        state_dir_forget(&cache->state_dir, file);
    }
    table_destroy(&cache->remote.locks);
    free((void *)cache->by_number);
    free(cache->free_numbers);
    table_destroy(&cache->sequences);
    table_destroy(&cache->prefixes.table);
    table_destroy(&cache->prefixes.anchors);
    table_destroy(&cache->pages);
    host_destroy(&cache->staging);
    host_destroy(&cache->host);
    pool_destroy(&cache->pool);
    if (cache->folding_rooms)
        device_free(cache->device, DEVICE_MEMORY_LOCAL, cache->folding_rooms);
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

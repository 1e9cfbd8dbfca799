#include "cache/memory/rings.h"

#include "protocol/base/size.h"

static size_t block_bytes(const struct model_layer *layer)
{
    return size_round_up(op_layout(&layer->shape).bytes, POOL_ALIGNMENT);
}

void rings_lay_out(const struct cache *cache, struct model *model)
{
    if (model->deterministic || cache->config.fold_bytes == 0)
        return;
    for (int32_t i = 0; i < model->layer_count; i++) {
        struct model_layer *layer = &model->layers[i];
        const size_t bytes = cache->io.ring_bytes(cache->io.context, &layer->shape);
        if (bytes == 0 || block_bytes(layer) + bytes > cache->config.fold_bytes)
            continue;
        layer->ring_offset = model->slot_bytes + model->ring_bytes;
        layer->ring_bytes = bytes;
        model->ring_bytes += size_round_up(bytes, POOL_ALIGNMENT);
    }
}

static recurd_status queue(const struct rings *rings, void *to, const void *from, size_t bytes,
                           struct error *error)
{
    const struct cache_io *io = &rings->cache->io;
    return io->copy(io->context, rings->worker, to, from, bytes, error);
}

recurd_status rings_furnish(const struct rings *rings, struct error *error)
{
    if (!rings->to)
        return RECURD_OK;
    const size_t offset = rings->model->slot_bytes;
    return queue(rings, rings->to + offset, rings->from ? rings->from + offset : NULL,
                 rings->model->ring_bytes, error);
}

/* The first that has a ring and ends after `offset`; or NULL. */
static const struct model_layer *next_ringed(const struct model *model, size_t offset)
{
    for (int32_t i = 0; i < model->layer_count; i++) {
        const struct model_layer *layer = &model->layers[i];
        if (layer->ring_bytes > 0 && offset < layer->state_offset + block_bytes(layer))
            return layer;
    }
    return NULL;
}

recurd_status rings_fold_first(const struct rings *rings, struct span *span, struct error *error)
{
    const struct cache *cache = rings->cache;
    const size_t offset = (uintptr_t)span->from - (uintptr_t)rings->from;
    const struct model_layer *layer =
        rings->from && !rings->to ? next_ringed(rings->model, offset) : NULL;
    if (!layer)
        return RECURD_OK;
    if (offset < layer->state_offset) {
        span->bytes = size_min(span->bytes, layer->state_offset - offset);
        return RECURD_OK;
    }
    char *block = cache->folding_rooms + (size_t)rings->worker * cache->config.fold_bytes;
    char *ring = block + block_bytes(layer);
    if (queue(rings, block, rings->from + layer->state_offset, block_bytes(layer), error) ||
        queue(rings, ring, rings->from + layer->ring_offset, layer->ring_bytes, error))
        return error->status;
    const size_t skipped = offset - layer->state_offset;
    span->from = block + skipped;
    span->bytes = size_min(span->bytes, block_bytes(layer) - skipped);
    return cache->io.fold(cache->io.context, rings->worker, &layer->shape, block, ring, error);
}

#include "cache/memory/rings.h"

#include "cache/engine/cache_op.h"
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

static bool has_rings(const struct image *image)
{
    return image->attachments.bytes == 0;
}

void rings_survey(struct errand *errand)
{
    struct move *move = &errand->move;
    const struct image *image = move->source ? move->source : move->target;
    const struct model *model = image              ? image->model
                                : errand->sequence ? errand->sequence->model
                                                   : NULL;
    if (!model || model->ring_bytes == 0)
        return;
    move->rings.model = model;
    if (move->reads_slot)
        move->rings.from = errand->cache->pool.base + errand->sequence->slot.extent.offset;
    else if (move->source && move->source->in_memory[TIER_DEVICE] && has_rings(move->source))
        move->rings.from = image_address(errand->cache, move->source);
    if (move->has_place && move->place.tier == TIER_DEVICE &&
        (!move->target || has_rings(move->target)))
        move->rings.to = place_address(errand->cache, move->place);
}

static recurd_status queue(const struct errand *errand, void *to, const void *from, size_t bytes,
                           struct error *error)
{
    const struct cache_io *io = &errand->cache->io;
    return io->copy(io->context, errand->move.thread, to, from, bytes, error);
}

recurd_status rings_furnish_place(const struct errand *errand, struct error *error)
{
    const struct move_rings *rings = &errand->move.rings;
    if (!rings->to)
        return RECURD_OK;
    const size_t offset = rings->model->slot_bytes;
    return queue(errand, rings->to + offset, rings->from ? rings->from + offset : NULL,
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

recurd_status rings_fold_first(const struct errand *errand, struct span *span, struct error *error)
{
    const struct cache *cache = errand->cache;
    const struct move_rings *rings = &errand->move.rings;
    const size_t offset = (uintptr_t)span->from - (uintptr_t)rings->from;
    const struct model_layer *layer =
        rings->from && !rings->to ? next_ringed(rings->model, offset) : NULL;
    if (!layer)
        return RECURD_OK;
    if (offset < layer->state_offset) {
        span->bytes = size_min(span->bytes, layer->state_offset - offset);
        return RECURD_OK;
    }
    char *block = cache->folding_rooms + errand->move.thread * cache->config.fold_bytes;
    char *ring = block + block_bytes(layer);
    if (queue(errand, block, rings->from + layer->state_offset, block_bytes(layer), error) ||
        queue(errand, ring, rings->from + layer->ring_offset, layer->ring_bytes, error))
        return error->status;
    const size_t skipped = offset - layer->state_offset;
    span->from = block + skipped;
    span->bytes = size_min(span->bytes, block_bytes(layer) - skipped);
    return cache->io.fold(cache->io.context, errand->move.thread, &layer->shape, block, ring,
                          error);
}

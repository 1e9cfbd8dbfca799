#include "cache/memory/transfer.h"

#include "protocol/base/dtype.h"
#include "protocol/formats/state_format.h"

#include <stdlib.h>

enum {
    WAIT_MS = 60000
};

recurd_status transfer_init(struct transfer *transfer, struct device *device, struct pool *pool,
                            struct error *error)
{
    *transfer = (struct transfer){.pool = pool};
    if (device_stream_create(device, &transfer->stream, error))
        return error->status;
    return device_event_create(device, &transfer->event, error);
}

void transfer_destroy(struct transfer *transfer)
{
    if (transfer->stream)
        device_stream_destroy(transfer->stream);
    if (transfer->event)
        device_event_destroy(transfer->event);
}

recurd_status transfer_await(struct device_stream *stream, struct device_event *event,
                             recurd_status queued, struct error *error)
{
    struct error later;
    struct error *report = queued ? &later : error;
    recurd_status status = device_event_record(event, stream, report);
    if (status == RECURD_OK) {
        /* Giving up would free memory under running work. A stop's time-out ends a hung device. */
        do
            status = device_event_wait(event, WAIT_MS, report);
        while (status == RECURD_TIMEOUT);
    }
    return queued ? queued : status;
}

recurd_status transfer_fold(const struct transfer *transfer, const struct op_shape *shape,
                            void *block, void *ring, struct advance_progress *progress,
                            struct error *error)
{
    struct advance_states states = {.progress = progress, .slot_count = 1, .ring = ring};
    advance_point_at_block(&states, shape, block);
    return advance_fold(transfer->stream, shape, &states, 1, error);
}

static recurd_dtype stored_type(const struct model_layer *layer, const struct layer_part *part)
{
    return part->is_state ? layer->shape.state_type : RECURD_F32;
}

recurd_status transfer_read(struct transfer *transfer, const struct sequence *sequence,
                            int32_t layer, const struct layer_part *part, void *state,
                            int64_t *position, struct error *error)
{
    const struct model_layer *layout = &sequence->model->layers[layer];
    char *slot = transfer->pool->base + sequence->slot.extent.offset;
    const recurd_dtype dtype = stored_type(layout, part);
    const size_t bytes = tensor_elements(&part->shape) * dtype_bytes(dtype);
    const bool converts = part->v_first || dtype != RECURD_F32;
    void *scratch = converts ? malloc(bytes) : NULL;
    if (converts && !scratch)
        return error_set(error, RECURD_NO_MEMORY, "no memory to convert the state");

    struct advance_progress progress = {0};
    const bool folds = part->is_state && layout->ring_bytes > 0;
    recurd_status status = RECURD_OK;
    if (folds)
        status = transfer_fold(transfer, &layout->shape, slot + layout->state_offset,
                               slot + layout->ring_offset,
                               (struct advance_progress *)(slot + layout->progress_offset), error);
    if (status == RECURD_OK)
        status = device_copy(transfer->stream, converts ? scratch : state,
                             slot + layout->state_offset + part->offset, bytes, error);
    if (status == RECURD_OK)
        status = device_copy(transfer->stream, &progress, slot + layout->progress_offset,
                             sizeof progress, error);
    status = transfer_await(transfer->stream, transfer->event, status, error);
    if (status == RECURD_OK && folds && progress.non_finite)
        status = error_set(error, RECURD_POISONED,
                           "layer %d of sequence \"%.128s\" has turned non-finite; are the keys "
                           "normalised? Set the state, or delete the sequence",
                           layer, sequence->id);

    const struct tensor stored = op_state(&layout->shape);
    if (status == RECURD_OK && converts)
        status = state_format_convert((struct state_elements){dtype, scratch},
                                      (struct state_elements){RECURD_F32, state}, stored.shape,
                                      part->v_first, error);
    free(scratch);
    *position = progress.position;
    return status;
}

recurd_status transfer_read_progress(struct transfer *transfer, const struct slot *slot,
                                     int32_t layers, struct advance_progress *progress,
                                     struct error *error)
{
    const recurd_status queued =
        device_copy(transfer->stream, progress, transfer->pool->base + slot->extent.offset,
                    (size_t)layers * sizeof *progress, error);
    return transfer_await(transfer->stream, transfer->event, queued, error);
}

static recurd_status queue_write(struct device_stream *stream, char *slot,
                                 const struct model_layer *layout, const struct layer_part *part,
                                 const void *data, const struct advance_progress *progress,
                                 struct error *error)
{
    const size_t bytes = tensor_elements(&part->shape) * dtype_bytes(stored_type(layout, part));
    if (device_copy(stream, slot + layout->state_offset + part->offset, data, bytes, error))
        return error->status;
    return part->is_state ? device_copy(stream, slot + layout->progress_offset, progress,
                                        sizeof *progress, error)
                          : RECURD_OK;
}

recurd_status transfer_write(struct transfer *transfer, const struct sequence *sequence,
                             int32_t layer, const struct layer_part *part,
                             const struct tensor *state, int64_t position, struct error *error)
{
    const struct model_layer *layout = &sequence->model->layers[layer];
    char *slot = transfer->pool->base + sequence->slot.extent.offset;
    const size_t elements = tensor_elements(state);
    const struct state_elements stored = {stored_type(layout, part),
                                          malloc(elements * sizeof(float))};
    if (!stored.data)
        return error_set(error, RECURD_NO_MEMORY, "no memory to convert the state");

    const struct advance_progress progress = {.position = position};
    recurd_status status = RECURD_OK;
    if (part->is_state)
        status = state_format_convert((struct state_elements){state->dtype, (void *)state->data},
                                      stored, state->shape, part->v_first, error);
    else
        dtype_to_f32(state->dtype, state->data, stored.data, elements);
    if (status == RECURD_OK && part->is_state && sequence->layers[layer].fault)
        status = device_fill(transfer->stream, slot + layout->state_offset, 0,
                             op_layout(&layout->shape).bytes, error);
    if (status == RECURD_OK && part->is_state && layout->ring_bytes > 0)
        status =
            device_fill(transfer->stream, slot + layout->ring_offset, 0, layout->ring_bytes, error);
    if (status == RECURD_OK)
        status = queue_write(transfer->stream, slot, layout, part, stored.data, &progress, error);
    status = transfer_await(transfer->stream, transfer->event, status, error);
    free(stored.data);
    return status;
}

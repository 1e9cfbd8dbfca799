#include "cache/transfer.h"

#include "protocol/dtype.h"

#include <stdlib.h>
#include <string.h>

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

struct tensor transfer_state_shape(const struct op_shape *shape, bool v_first)
{
    struct tensor state = op_state(shape);
    if (v_first) {
        state.shape[1] = shape->value_dim;
        state.shape[2] = shape->key_dim;
    }
    return state;
}

/* Swaps the last two axes of `shape`, which describes `from`. Neither side need be aligned. */
static void transpose(const struct tensor *shape, const void *from, void *to)
{
    const size_t rows = (size_t)shape->shape[1];
    const size_t columns = (size_t)shape->shape[2];
    for (size_t head = 0; head < (size_t)shape->shape[0]; head++)
        for (size_t row = 0; row < rows; row++)
            for (size_t column = 0; column < columns; column++)
                memcpy((char *)to + ((head * columns + column) * rows + row) * sizeof(float),
                       (const char *)from +
                           ((head * rows + row) * columns + column) * sizeof(float),
                       sizeof(float));
}

recurd_status transfer_read(struct transfer *transfer, const struct sequence *sequence,
                            int32_t layer, bool v_first, void *state, int64_t *position,
                            struct error *error)
{
    const struct model_layer *layout = &sequence->model->layers[layer];
    const struct tensor shape = op_state(&layout->shape);
    const char *slot = transfer->pool->base + sequence->slot.extent.offset;
    void *scratch = v_first ? malloc(tensor_bytes(&shape)) : NULL;
    if (v_first && !scratch)
        return error_set(error, RECURD_NO_MEMORY, "no memory to transpose the state");

    struct advance_progress progress = {0};
    recurd_status status = device_copy(transfer->stream, v_first ? scratch : state,
                                       slot + layout->state_offset, tensor_bytes(&shape), error);
    if (status == RECURD_OK)
        status = device_copy(transfer->stream, &progress, slot + layout->progress_offset,
                             sizeof progress, error);
    status = transfer_await(transfer->stream, transfer->event, status, error);

    if (status == RECURD_OK && v_first)
        transpose(&shape, scratch, state);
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

recurd_status transfer_write(struct transfer *transfer, const struct sequence *sequence,
                             int32_t layer, bool v_first, const struct tensor *state,
                             int64_t position, struct error *error)
{
    const struct model_layer *layout = &sequence->model->layers[layer];
    char *slot = transfer->pool->base + sequence->slot.extent.offset;
    const size_t elements = tensor_elements(state);
    float *scratch = malloc((v_first ? 2 : 1) * elements * sizeof *scratch);
    if (!scratch)
        return error_set(error, RECURD_NO_MEMORY, "no memory to convert the state");
    dtype_to_f32(state->dtype, state->data, v_first ? scratch + elements : scratch, elements);
    if (v_first)
        transpose(state, scratch + elements, scratch);

    const struct advance_progress progress = {.position = position};
    recurd_status status = device_copy(transfer->stream, slot + layout->state_offset, scratch,
                                       elements * sizeof *scratch, error);
    if (status == RECURD_OK)
        status = device_copy(transfer->stream, slot + layout->progress_offset, &progress,
                             sizeof progress, error);
    status = transfer_await(transfer->stream, transfer->event, status, error);
    free(scratch);
    return status;
}

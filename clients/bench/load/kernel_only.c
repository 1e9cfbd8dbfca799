#include "clients/bench/load/kernel_only.h"

#include "protocol/base/dtype.h"

enum {
    TIMEOUT_MS = 30000
};

/* Device memory that holds a copy of `from`, or zeros if that is NULL. Returns NULL on failure. */
static void *place(struct solo *solo, const void *from, size_t bytes, struct error *error)
{
    void *memory;
    if (device_alloc(solo->device, DEVICE_MEMORY_LOCAL, bytes, &memory, error))
        return NULL;
    solo->memory[solo->memory_count++] = memory;
    const recurd_status status = from ? device_copy(solo->stream, memory, from, bytes, error)
                                      : device_fill(solo->stream, memory, 0, bytes, error);
    return status ? NULL : memory;
}

static recurd_status place_tensors(struct solo *solo, struct error *error)
{
    struct advance *advance = &solo->advance;
    for (struct advance_tensor *input = advance->inputs; input < advance->inputs + OP_INPUT_COUNT;
         input++) {
        if (!input->data)
            continue;
        const size_t elements = (size_t)(advance->tokens * input->token_stride);
        input->data = place(solo, input->data, elements * dtype_bytes(input->dtype), error);
        if (!input->data)
            return error->status;
    }
    const size_t sequences = (size_t)advance->sequences;
    const struct tensor state = op_state(&advance->shape);
    const struct tensor output =
        op_expect(&op_describe(advance->shape.kind)->output, &advance->shape, advance->tokens);
    float *states = place(solo, NULL, sequences * tensor_bytes(&state), error);
    advance->states = (struct advance_states){states, states, .slot_count = advance->sequences,
                                              .slot_bytes = (int64_t)tensor_bytes(&state)};
    advance->output = place(solo, NULL, tensor_bytes(&output), error);
    advance->cu_seqlens =
        place(solo, advance->cu_seqlens, (sequences + 1) * sizeof(int32_t), error);
    return states && advance->output && advance->cu_seqlens ? RECURD_OK : error->status;
}

recurd_status solo_open(struct solo *solo, const char *device, const struct advance *advance,
                        struct error *error)
{
    solo->advance = *advance;
    if (device_open(device, &solo->device, error) ||
        device_stream_create(solo->device, &solo->stream, error) ||
        device_event_create(solo->device, &solo->start, error) ||
        device_event_create(solo->device, &solo->end, error) || place_tensors(solo, error) ||
        advance_plan(solo->device, &solo->advance, (struct advance_choice){0}, &solo->plan, error))
        return error_wrap(error, "running the kernel alone on %s", device);
    solo->workspace = place(solo, NULL, solo->plan.workspace_bytes, error);
    double unused_us;
    return solo->workspace ? solo_run(solo, &unused_us, error) : error->status;
}

void solo_close(struct solo *solo)
{
    device_stream_destroy(solo->stream);
    device_event_destroy(solo->start);
    device_event_destroy(solo->end);
    for (int i = 0; i < solo->memory_count; i++)
        device_free(solo->device, DEVICE_MEMORY_LOCAL, solo->memory[i]);
    device_close(solo->device);
}

recurd_status solo_run(struct solo *solo, double *elapsed_us, struct error *error)
{
    if (device_event_record(solo->start, solo->stream, error) ||
        advance_launch(solo->stream, &solo->advance, &solo->plan, solo->workspace, error) ||
        device_event_record(solo->end, solo->stream, error) ||
        device_event_wait(solo->end, TIMEOUT_MS, error))
        return error->status;
    return device_event_elapsed(solo->start, solo->end, elapsed_us, error);
}

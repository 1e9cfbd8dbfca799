#include "clients/bench/load/kernel_only.h"

#include "protocol/base/dtype.h"

enum {
    TIMEOUT_MS = 30000
};

/* Device memory that holds a copy of `from`, or zeros if that is NULL. Returns NULL on failure. */
static void *place(struct kernel_only *kernel_only, const void *from, size_t bytes,
                   struct error *error)
{
    void *memory;
    if (device_alloc(kernel_only->device, DEVICE_MEMORY_LOCAL, bytes, &memory, error))
        return NULL;
    kernel_only->memory[kernel_only->memory_count++] = memory;
    const recurd_status status = from ? device_copy(kernel_only->stream, memory, from, bytes, error)
                                      : device_fill(kernel_only->stream, memory, 0, bytes, error);
    return status ? NULL : memory;
}

static recurd_status place_tensors(struct kernel_only *kernel_only, struct error *error)
{
    struct advance *advance = &kernel_only->advance;
    for (struct advance_tensor *input = advance->inputs; input < advance->inputs + OP_INPUT_COUNT;
         input++) {
        if (!input->data)
            continue;
        const size_t elements = (size_t)(advance->tokens * input->token_stride);
        input->data = place(kernel_only, input->data, elements * dtype_bytes(input->dtype), error);
        if (!input->data)
            return error->status;
    }
    const size_t sequences = (size_t)advance->sequences;
    const struct tensor state = op_state(&advance->shape);
    const struct tensor output =
        op_expect(&op_describe(advance->shape.kind)->output, &advance->shape, advance->tokens);
    float *states = place(kernel_only, NULL, sequences * tensor_bytes(&state), error);
    advance->states = (struct advance_states){states, states, .slot_count = advance->sequences,
                                              .slot_bytes = (int64_t)tensor_bytes(&state)};
    advance->output = place(kernel_only, NULL, tensor_bytes(&output), error);
    advance->cu_seqlens =
        place(kernel_only, advance->cu_seqlens, (sequences + 1) * sizeof(int32_t), error);
    return states && advance->output && advance->cu_seqlens ? RECURD_OK : error->status;
}

recurd_status kernel_only_open(struct kernel_only *kernel_only, const char *device,
                               const struct advance *advance, struct error *error)
{
    kernel_only->advance = *advance;
    if (device_open(device, &kernel_only->device, error) ||
        device_stream_create(kernel_only->device, &kernel_only->stream, error) ||
        device_event_create(kernel_only->device, &kernel_only->start, error) ||
        device_event_create(kernel_only->device, &kernel_only->end, error) ||
        place_tensors(kernel_only, error) ||
        advance_plan(kernel_only->device, &kernel_only->advance, (struct advance_choice){0},
                     &kernel_only->plan, error))
        return error_wrap(error, "running the kernel alone on %s", device);
    kernel_only->workspace = place(kernel_only, NULL, kernel_only->plan.workspace_bytes, error);
    double unused_us;
    return kernel_only->workspace ? kernel_only_run(kernel_only, &unused_us, error) : error->status;
}

void kernel_only_close(struct kernel_only *kernel_only)
{
    device_stream_destroy(kernel_only->stream);
    device_event_destroy(kernel_only->start);
    device_event_destroy(kernel_only->end);
    for (int i = 0; i < kernel_only->memory_count; i++)
        device_free(kernel_only->device, DEVICE_MEMORY_LOCAL, kernel_only->memory[i]);
    device_close(kernel_only->device);
}

recurd_status kernel_only_run(struct kernel_only *kernel_only, double *elapsed_us,
                              struct error *error)
{
    if (device_event_record(kernel_only->start, kernel_only->stream, error) ||
        advance_launch(kernel_only->stream, &kernel_only->advance, &kernel_only->plan,
                       kernel_only->workspace, error) ||
        device_event_record(kernel_only->end, kernel_only->stream, error) ||
        device_event_wait(kernel_only->end, TIMEOUT_MS, error))
        return error->status;
    return device_event_elapsed(kernel_only->start, kernel_only->end, elapsed_us, error);
}

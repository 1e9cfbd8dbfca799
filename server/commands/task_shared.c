#include "server/commands/task_shared.h"

#include "protocol/base/dtype.h"

#include <inttypes.h>

/* Points `tensor` into the buffer. It settles the stride, and `*held` takes a reference. */
static recurd_status locate(const struct tether *tether, struct shared_place place,
                            struct tensor *tensor, int64_t *token_stride, struct buffer **held,
                            struct error *error)
{
    struct buffer *buffer = tether_find_buffer(tether, place.buffer, error);
    if (!buffer || tensor_settle_stride(tensor, token_stride, error))
        return error->status;
    const size_t offset = (size_t)place.offset;
    const size_t span = tensor_span_bytes(tensor, *token_stride);
    if (offset > buffer->memory.bytes || span > buffer->memory.bytes - offset)
        return error_set(error, RECURD_INVALID,
                         "its %zu bytes at offset %zu do not fit buffer %" PRId64 ", which has %zu",
                         span, offset, place.buffer, buffer->memory.bytes);
    if (offset % dtype_bytes(tensor->dtype) != 0)
        return error_set(error, RECURD_INVALID, "its offset, %zu, is not aligned to %s", offset,
                         dtype_name(tensor->dtype));
    tensor->data = buffer->memory.data + offset;
    *held = buffer;
    buffer->references++;
    return RECURD_OK;
}

static recurd_status share_input(struct task *task, const struct tether *tether, const char *name,
                                 const struct shared_tensor *given, struct error *error)
{
    const struct op_tensor_spec *spec = NULL;
    struct tensor tensor;
    if (op_find_tensor(task->call.shape.kind, name, &spec, error))
        return error->status;
    if (task->buffers[spec->input])
        return error_set(error, RECURD_INVALID, "%s is given twice", name);
    int64_t stride = given->token_stride;
    if (tensor_from_names(given->dtype, given->shape.items, given->shape.count, &tensor, error) ||
        locate(tether, (struct shared_place){given->buffer, given->offset}, &tensor, &stride,
               &task->buffers[spec->input], error))
        return error_wrap(error, "%s", name);
    return op_call_set_strided(&task->call, name, &tensor, stride, error);
}

recurd_status task_share_inputs(struct task *task, const struct tether *tether,
                                const struct advance_entry *entry, struct error *error)
{
    const struct shared_tensor *inputs = entry->shared_inputs.items;
    for (size_t i = 0; i < entry->shared_inputs.count; i++)
        if (share_input(task, tether, entry->shared_inputs.names[i], &inputs[i], error))
            return error->status;
    return RECURD_OK;
}

/* An output must not overlap an input, since kernels read inputs after writing outputs. */
static recurd_status check_apart(const struct task *task, const struct op_tensor_spec *spec,
                                 struct error *error)
{
    const struct tensor *input = &task->call.inputs[spec->input];
    const struct buffer *buffer = task->buffers[spec->input];
    if (input->rank > 0 && !buffer && !op_is_parameter(spec))
        return error_set(error, RECURD_INVALID, "the output is in a buffer, so %s must be too",
                         spec->name);
    if (buffer != task->output_buffer)
        return RECURD_OK;
    const char *start = input->data;
    const char *output = task->output;
    if (start < output + tensor_bytes(&task->call.output) &&
        output < start + op_call_span_bytes(&task->call, spec->input))
        return error_set(error, RECURD_INVALID, "the output overlaps %s", spec->name);
    return RECURD_OK;
}

recurd_status task_share_output(struct task *task, const struct tether *tether,
                                const struct advance_entry *entry, struct error *error)
{
    struct tensor output = task->call.output;
    if (locate(tether, entry->output, &output, &(int64_t){0}, &task->output_buffer, error))
        return error_wrap(error, "the output");
    task->output = (void *)output.data;

    const struct op_descriptor *op = op_describe(task->call.shape.kind);
    for (size_t i = 0; i < op->tensor_count; i++)
        if (check_apart(task, &op->tensors[i], error))
            return error->status;
    return RECURD_OK;
}

void task_release_buffers(struct task *task)
{
    for (size_t i = 0; i < OP_INPUT_COUNT; i++)
        buffer_drop(task->buffers[i]);
    buffer_drop(task->output_buffer);
}

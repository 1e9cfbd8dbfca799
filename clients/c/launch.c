#include "clients/c/launch.h"

#include "clients/c/sized.h"
#include "kernels/choice.h"
#include "protocol/dtype.h"

#include <inttypes.h>
#include <stdio.h>

enum {
    WORKSPACE_ALIGNMENT = 256
};

recurd_status launch_check_address(const struct launch *launch, const char *name,
                                   const void *address, size_t alignment, struct error *error)
{
    if (!address)
        return RECURD_OK;
    if ((uintptr_t)address % alignment)
        return error_set(error, RECURD_INVALID, "%s must be aligned to %zu bytes", name, alignment);
    const struct device_place place = device_locate(launch->device, address);
    if (!place.reachable)
        return error_set(error, RECURD_INVALID, "%s is in %s, but the kernels run on %s", name,
                         place.name, device_describe(launch->device)->id);
    return RECURD_OK;
}

static recurd_status read_input(struct launch *launch, const recurd_tensor *inputs, size_t index,
                                struct op_call *call, struct error *error)
{
    const char *name = NULL;
    const struct op_tensor_spec *spec = NULL;
    struct tensor tensor;
    int64_t stride = 0;
    if (sized_read_tensor(inputs, index, &name, &tensor, &stride, error) ||
        op_find_tensor(call->shape.kind, name, &spec, error) ||
        op_call_set_tensor(call, name, &tensor, error))
        return error->status;
    if (op_is_parameter(spec) && stride != (int64_t)tensor_row_elements(&tensor))
        return error_set(error, RECURD_INVALID, "%s must be dense, but has a stride of %" PRId64,
                         name, stride);
    launch->advance.inputs[spec->input] =
        (struct advance_tensor){tensor.data, tensor.dtype, stride};
    if (tensor_elements(&tensor) == 0)
        return RECURD_OK;
    return launch_check_address(launch, name, tensor.data, dtype_bytes(tensor.dtype), error);
}

static recurd_status read_call(struct launch *launch, const recurd_launch_args *args,
                               struct error *error)
{
    struct advance *advance = &launch->advance;
    unsigned held = 0;
    for (unsigned input = 0; input < OP_INPUT_COUNT; input++)
        held |= advance->inputs[input].data ? 1U << input : 0;

    struct op_call call = {.shape = advance->shape};
    for (size_t i = 0; i < args->input_count; i++)
        if (read_input(launch, args->inputs, i, &call, error))
            return error->status;
    if (call.shape.value_heads == 0 && op_call_infer_shape(&call, &advance->shape, error))
        return error->status;
    call.shape = advance->shape;
    call.options = op_default_options(&call.shape);

    if (args->option_count > 0 && !args->options)
        return error_set(error, RECURD_INVALID, "options is NULL, but option_count is not 0");
    for (size_t i = 0; i < args->option_count; i++) {
        const recurd_option *option = &args->options[i];
        if (op_call_set_option(&call, option->name ? option->name : "", option->value, error))
            return error->status;
    }
    if (op_call_check(&call, held, error))
        return error->status;
    advance->options = call.options;
    advance->tokens = (int32_t)call.tokens;
    launch->output_bytes = tensor_bytes(&call.output);
    return RECURD_OK;
}

static recurd_status read_lengths(struct advance *advance, const recurd_launch_args *args,
                                  struct error *error)
{
    if (args->sequence_count >= INT32_MAX)
        return error_set(error, RECURD_TOO_LARGE, "%zu sequences are too many",
                         args->sequence_count);
    advance->cu_seqlens = args->cu_seqlens;
    advance->sequences = (int32_t)args->sequence_count;
    advance->shortest = args->shortest;
    advance->longest =
        args->longest && args->longest < advance->tokens ? args->longest : advance->tokens;
    if ((int64_t)advance->shortest * advance->sequences > advance->tokens)
        return error_set(error, RECURD_INVALID,
                         "%d sequences of at least %d tokens do not fit in the inputs' %d",
                         advance->sequences, advance->shortest, advance->tokens);
    return RECURD_OK;
}

recurd_status launch_plan(struct launch *launch, const recurd_launch_args *args,
                          struct error *error)
{
    launch->advance.output = args->output;
    if (read_call(launch, args, error) || read_lengths(&launch->advance, args, error) ||
        choice_read(args->kernel, args->context_parallel, &launch->choice, error))
        return error->status;
    return advance_plan(launch->device, &launch->advance, launch->choice, &launch->plan, error);
}

static recurd_status check_room(const struct launch *launch, const recurd_launch_args *args,
                                struct error *error)
{
    if (args->output_bytes < launch->output_bytes)
        return error_set(error, RECURD_INVALID, "the output needs %zu bytes, but has %zu",
                         launch->output_bytes, args->output_bytes);
    if (args->workspace_bytes < launch->plan.workspace_bytes)
        return error_set(error, RECURD_INVALID, "the workspace needs %zu bytes, but has %zu",
                         launch->plan.workspace_bytes, args->workspace_bytes);
    const struct advance *advance = &launch->advance;
    if (launch_check_address(launch, "the output", launch->output_bytes ? args->output : NULL,
                             dtype_bytes(advance->inputs[OP_Q].dtype), error) ||
        launch_check_address(launch, "cu_seqlens", advance->cu_seqlens, sizeof(int32_t), error) ||
        launch_check_address(launch, "the workspace",
                             launch->plan.workspace_bytes ? args->workspace : NULL,
                             WORKSPACE_ALIGNMENT, error))
        return error->status;
    return RECURD_OK;
}

/* Only where the call itself does the work are the lengths final, and readable, by now. */
static recurd_status check_lengths(const struct advance *advance, struct error *error)
{
    const int32_t *bounds = advance->cu_seqlens;
    if (!bounds || advance->sequences == 0)
        return RECURD_OK;
    if (bounds[0] != 0 || bounds[advance->sequences] > advance->tokens)
        return error_set(error, RECURD_INVALID,
                         "cu_seqlens runs from %d to %d, but must run from 0 to at most %d",
                         bounds[0], bounds[advance->sequences], advance->tokens);
    for (int32_t i = 0; i < advance->sequences; i++) {
        const int64_t length = (int64_t)bounds[i + 1] - bounds[i];
        if (length < advance->shortest || length > advance->longest)
            return error_set(error, RECURD_INVALID,
                             "cu_seqlens gives sequence %d a length of %" PRId64
                             ", but it must be from %d to %d",
                             i, length, advance->shortest, advance->longest);
    }
    return RECURD_OK;
}

static recurd_status write_report(const struct launch *launch, recurd_advance_report *given,
                                  struct error *error)
{
    if (!given)
        return RECURD_OK;
    recurd_advance_report report = {0};
    if (launch->advance.sequences > 0)
        snprintf(report.kernel, sizeof report.kernel, "%s", advance_plan_name(&launch->plan));
    return sized_write(given, &report, sizeof report, "recurd_advance_report", error);
}

recurd_status launch_queue(struct launch *launch, const recurd_launch_args *args,
                           struct error *error)
{
    const bool immediate = device_describe(launch->device)->kind == DEVICE_CPU && !args->stream;
    struct device_stream stream;
    if (check_room(launch, args, error) || (immediate && check_lengths(&launch->advance, error)) ||
        device_stream_borrow(launch->device, args->stream, &stream, error) ||
        write_report(launch, args->report, error))
        return error->status;
    return advance_launch(&stream, &launch->advance, &launch->plan, args->workspace, error);
}

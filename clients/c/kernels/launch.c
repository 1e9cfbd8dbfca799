#include "clients/c/kernels/launch.h"

#include "clients/c/sized.h"
#include "kernels/choice.h"
#include "protocol/base/dtype.h"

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

static recurd_status read_options(const recurd_launch_args *args, struct op_call *call,
                                  struct error *error)
{
    call->options = op_default_options(&call->shape);
    return sized_read_options(args->options, args->option_count, call, error);
}

static recurd_status take_inputs(struct launch *launch, const struct op_call *call,
                                 struct error *error)
{
    for (enum op_input input = 0; input < OP_INPUT_COUNT; input++) {
        const struct tensor *given = &call->inputs[input];
        if (given->rank == 0)
            continue;
        launch->advance.inputs[input] =
            (struct advance_tensor){given->data, given->dtype, call->token_strides[input]};
        if (tensor_elements(given) > 0 &&
            launch_check_address(launch, op_tensor(call->shape.kind, input)->name, given->data,
                                 dtype_bytes(given->dtype), error))
            return error->status;
    }
    advance_unpack(&launch->advance);
    return RECURD_OK;
}

static recurd_status read_call(struct launch *launch, const recurd_launch_args *args,
                               struct error *error)
{
    struct advance *advance = &launch->advance;
    unsigned held = 0;
    for (unsigned input = 0; input < OP_INPUT_COUNT; input++)
        held |= advance->inputs[input].data ? 1U << input : 0;

    struct op_call call = {.shape = advance->shape};
    if (sized_read_inputs(args->inputs, args->input_count, &call, error) ||
        read_options(args, &call, error))
        return error->status;
    /* The shape depends on an option, and the options' defaults on the shape. */
    if (launch->infers_shape &&
        (op_call_infer_shape(&call, &call.shape, error) || read_options(args, &call, error)))
        return error->status;
    if (op_call_check(&call, held, error) ||
        op_call_check_sequences(&call, args->sequence_count, error))
        return error->status;
    advance->shape = call.shape;
    advance->options = call.options;
    advance->tokens = (int32_t)call.tokens;
    launch->output_bytes = tensor_bytes(&call.output);
    return take_inputs(launch, &call, error);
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

recurd_status launch_read(struct launch *launch, const recurd_launch_args *args,
                          struct error *error)
{
    launch->advance.output = args->output;
    if (read_call(launch, args, error) || read_lengths(&launch->advance, args, error))
        return error->status;
    return choice_read(args->kernel, args->context_parallel, &launch->choice, error);
}

recurd_status launch_plan(struct launch *launch, struct error *error)
{
    return advance_plan(launch->device, &launch->advance, launch->choice, &launch->plan, error);
}

bool launch_is_immediate(const struct launch *launch, const void *stream)
{
    return device_describe(launch->device)->kind == DEVICE_CPU && !stream;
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

recurd_status launch_ready(const struct launch *launch, const recurd_launch_args *args,
                           struct device_stream *stream, struct error *error)
{
    const bool immediate = launch_is_immediate(launch, args->stream);
    if (check_room(launch, args, error) || (immediate && check_lengths(&launch->advance, error)) ||
        device_stream_borrow(launch->device, args->stream, stream, error))
        return error->status;
    return write_report(launch, args->report, error);
}

recurd_status launch_queue(struct launch *launch, const recurd_launch_args *args,
                           struct error *error)
{
    struct device_stream stream;
    if (launch_ready(launch, args, &stream, error))
        return error->status;
    return advance_launch(&stream, &launch->advance, &launch->plan, args->workspace, error);
}

/*
 * The entries of <recurd/ops.h>. An advance reads its inputs (launch.c), describes the caller's
 * pool (caller_pool.c), plans, checks the addresses and queues the kernels. A refused call queues
 * nothing.
 */
#include "clients/c/kernels/ops.h"

#include "clients/c/client.h"
#include "clients/c/kernels/caller_pool.h"
#include "clients/c/kernels/devices.h"
#include "clients/c/sized.h"

_Static_assert(RECURD_OPS_CHUNK_TOKENS == ADVANCE_CHUNK_TOKENS,
               "the header gives the kernels' size");

recurd_launch_args ops_common_part(const recurd_ops_args *args)
{
    return (recurd_launch_args){
        .sequence_count = args->sequence_count,
        .cu_seqlens = args->cu_seqlens,
        .shortest = args->shortest,
        .longest = args->longest,
        .inputs = args->inputs,
        .input_count = args->input_count,
        .options = args->options,
        .option_count = args->option_count,
        .kernel = args->kernel,
        .context_parallel = args->context_parallel,
        .output = args->output,
        .output_bytes = args->output_bytes,
        .stream = args->stream,
        .workspace = args->workspace,
        .workspace_bytes = args->workspace_bytes,
        .report = args->report,
    };
}

/* Copies the arguments, and finds the operator and the device. */
static recurd_status begin(const recurd_ops_args *given, recurd_ops_args *args,
                           struct launch *launch, struct error *error)
{
    *launch = (struct launch){.infers_shape = true};
    if (sized_read(args, sizeof *args, given, "recurd_ops_args", error))
        return error->status;
    launch->choice.deterministic = args->deterministic;
    launch->choice.always_defers = args->always_defer;
    launch->advance.shape = (struct op_shape){.key_heads = args->key_heads,
                                              .value_heads = args->value_heads,
                                              .key_dim = args->key_dim,
                                              .value_dim = args->value_dim,
                                              .state_type = args->state_type};
    if (op_find(args->op ? args->op : "", &launch->advance.shape.kind, error))
        return error->status;
    return devices_get(args->device ? args->device : "", &launch->device, error);
}

recurd_status ops_read(const recurd_ops_args *given, recurd_ops_args *args, struct launch *launch,
                       struct error *error)
{
    if (begin(given, args, launch, error))
        return error->status;
    const recurd_launch_args common = ops_common_part(args);
    return launch_read(launch, &common, error) ? error->status
                                               : caller_pool_describe(launch, args, error);
}

static recurd_status plan(const recurd_ops_args *given, recurd_ops_args *args,
                          struct launch *launch, struct error *error)
{
    return ops_read(given, args, launch, error) ? error->status : launch_plan(launch, error);
}

/* For a call without inputs, whose arguments give the whole shape. */
static recurd_status begin_without_inputs(const recurd_ops_args *given, recurd_ops_args *args,
                                          struct launch *launch, struct error *error)
{
    struct op_shape *shape = &launch->advance.shape;
    if (begin(given, args, launch, error))
        return error->status;
    shape->householders = args->num_householder;
    shape->conv_width = args->conv_width;
    shape->conv_channels = shape->conv_width ? op_channels(shape) : 0;
    return op_check_kernel_shape(shape, error);
}

static recurd_status fold(const recurd_ops_args *given, struct error *error)
{
    struct launch launch;
    struct device_stream stream;
    recurd_ops_args args;
    if (begin_without_inputs(given, &args, &launch, error))
        return error->status;
    if (args.sequence_count >= INT32_MAX)
        return error_set(error, RECURD_TOO_LARGE, "%zu sequences are too many",
                         args.sequence_count);
    if (!args.final_states && args.sequence_count > 0)
        return error_set(error, RECURD_INVALID, "final_states is missing");
    args.initial_states = args.final_states;
    args.draft = RECURD_DRAFT_NONE;
    launch.advance.sequences = (int32_t)args.sequence_count;
    if (caller_pool_describe(&launch, &args, error) || caller_pool_check(&launch, &args, error) ||
        device_stream_borrow(launch.device, args.stream, &stream, error))
        return error->status;
    return advance_fold(&stream, &launch.advance.shape, &launch.advance.states,
                        launch.advance.sequences, error);
}

recurd_status recurd_ops_layout(const recurd_ops_args *args, recurd_ops_block *block)
{
    struct error error;
    struct launch launch;
    recurd_ops_args own;
    if (plan(args, &own, &launch, &error))
        return client_fail(&error);
    const struct op_layout layout = op_layout(&launch.advance.shape);
    const recurd_ops_block found = {.bytes = caller_pool_slot_bytes(&launch.advance.shape, &own),
                                    .window_offset = layout.window.offset,
                                    .spare_offset = layout.spare.offset};
    return sized_write(block, &found, sizeof found, "recurd_ops_block", &error)
               ? client_fail(&error)
               : RECURD_OK;
}

recurd_status recurd_ops_workspace_bytes(const recurd_ops_args *args, size_t *bytes)
{
    struct error error;
    struct launch launch;
    recurd_ops_args own;
    if (!bytes)
        return client_refuse_null();
    *bytes = 0;
    if (plan(args, &own, &launch, &error))
        return client_fail(&error);
    *bytes = launch.plan.workspace_bytes;
    return RECURD_OK;
}

recurd_status recurd_ops_advance(const recurd_ops_args *args)
{
    struct error error;
    struct launch launch;
    recurd_ops_args own;
    if (plan(args, &own, &launch, &error) || caller_pool_check(&launch, &own, &error))
        return client_fail(&error);
    const recurd_launch_args common = ops_common_part(&own);
    return launch_queue(&launch, &common, &error) ? client_fail(&error) : RECURD_OK;
}

recurd_status recurd_ops_ring_bytes(const recurd_ops_args *args, size_t *bytes)
{
    struct error error;
    struct launch launch;
    recurd_ops_args own;
    if (!bytes)
        return client_refuse_null();
    *bytes = 0;
    if (begin_without_inputs(args, &own, &launch, &error))
        return client_fail(&error);
    *bytes = advance_caller_ring_bytes(launch.device, &launch.advance.shape);
    return RECURD_OK;
}

recurd_status recurd_ops_fold(const recurd_ops_args *args)
{
    struct error error;
    return fold(args, &error) ? client_fail(&error) : RECURD_OK;
}

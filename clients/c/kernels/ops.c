#include "clients/c/client.h"
#include "clients/c/kernels/devices.h"
#include "clients/c/kernels/launch.h"
#include "clients/c/sized.h"
#include "protocol/base/dtype.h"

#include <recurd/ops.h>

_Static_assert(RECURD_OPS_CHUNK_TOKENS == ADVANCE_CHUNK_TOKENS,
               "the header gives the kernels' size");

/* What a call has in common with an attached one. */
static recurd_launch_args common_part(const recurd_ops_args *args)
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

static bool is_bare(const struct op_shape *shape)
{
    return shape->conv_width == 0 && shape->spare_bytes == 0;
}

static size_t block_bytes(const struct op_shape *shape)
{
    const struct op_layout layout = op_layout(shape);
    return is_bare(shape) ? layout.state.bytes : layout.bytes;
}

/* The caller's final blocks may hold anything, so their counters are not used. */
static struct advance_states place_states(const struct op_shape *shape, const recurd_ops_args *args)
{
    struct advance_states from = {0};
    struct advance_states states = {
        .slots = args->state_indices,
        .slot_bytes = (int64_t)block_bytes(shape),
        .slot_count = (int32_t)(args->state_count ? args->state_count : args->sequence_count),
    };
    if (args->initial_states)
        advance_point_at_block(&from, shape, (void *)args->initial_states);
    if (args->final_states)
        advance_point_at_block(&states, shape, args->final_states);
    states.initial = from.initial;
    states.windows.initial = from.windows.initial;
    states.arrivals = NULL;
    return states;
}

static recurd_status plan(const recurd_ops_args *given, recurd_ops_args *args,
                          struct launch *launch, struct error *error)
{
    *launch = (struct launch){.infers_shape = true};
    if (sized_read(args, sizeof *args, given, "recurd_ops_args", error) ||
        op_find(args->op ? args->op : "", &launch->advance.shape.kind, error) ||
        devices_get(args->device ? args->device : "", &launch->device, error))
        return error->status;
    struct op_shape *shape = &launch->advance.shape;
    *shape = (struct op_shape){shape->kind,   args->key_heads, args->value_heads,
                               args->key_dim, args->value_dim, .state_type = args->state_type};
    launch->choice.deterministic = args->deterministic;
    const recurd_launch_args common = common_part(args);
    if (launch_plan(launch, &common, error))
        return error->status;
    /* Their layout follows from the shape, and with a convolution the plan depends on them. */
    launch->advance.states = place_states(shape, args);
    if (shape->conv_width == 0)
        return RECURD_OK;
    return advance_plan(launch->device, &launch->advance, launch->choice, &launch->plan, error);
}

static recurd_status check_states(const struct launch *launch, const recurd_ops_args *args,
                                  struct error *error)
{
    const struct op_shape *shape = &launch->advance.shape;
    const size_t wide = shape->value_dim % 4 ? sizeof(float) : 4 * sizeof(float);
    const size_t rows =
        is_bare(shape) && shape->value_dim % 4 ? dtype_bytes(shape->state_type) : 4 * sizeof(float);
    const struct {
        const char *name;
        const void *address;
        size_t alignment;
    } arrays[] = {
        {"initial_states", args->initial_states, rows},
        {"final_states", args->final_states, rows},
        {"chunk_states", args->chunk_states, wide},
        {"state_indices", args->state_indices, sizeof(int32_t)},
        {"first_chunks", args->first_chunks, sizeof(int32_t)},
    };
    for (size_t i = 0; i < sizeof arrays / sizeof *arrays; i++)
        if (launch_check_address(launch, arrays[i].name, arrays[i].address, arrays[i].alignment,
                                 error))
            return error->status;
    if (args->chunk_states && !args->first_chunks)
        return error_set(error, RECURD_INVALID, "chunk_states needs first_chunks");
    if (args->state_count > INT32_MAX)
        return error_set(error, RECURD_TOO_LARGE, "%zu states are too many", args->state_count);
    if (!args->state_indices && args->state_count && args->state_count < args->sequence_count)
        return error_set(error, RECURD_INVALID, "there are %zu sequences, but only %zu states",
                         args->sequence_count, args->state_count);
    return RECURD_OK;
}

recurd_status recurd_ops_layout(const recurd_ops_args *args, recurd_ops_block *block)
{
    struct error error;
    struct launch launch;
    recurd_ops_args own;
    if (plan(args, &own, &launch, &error))
        return client_fail(&error);
    const struct op_layout layout = op_layout(&launch.advance.shape);
    const recurd_ops_block found = {.bytes = block_bytes(&launch.advance.shape),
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
    if (plan(args, &own, &launch, &error) || check_states(&launch, &own, &error))
        return client_fail(&error);
    launch.advance.chunk_states = own.chunk_states;
    launch.advance.first_chunks = own.first_chunks;
    const recurd_launch_args common = common_part(&own);
    return launch_queue(&launch, &common, &error) ? client_fail(&error) : RECURD_OK;
}

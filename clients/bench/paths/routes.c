#include "clients/bench/paths/routes.h"

#include <recurd/ops.h>

static char *output_of(const struct run *run, int32_t layer)
{
    return run->outputs + layer * run->output_stride;
}

static recurd_advance_args request_for(const struct run *run, int32_t layer)
{
    const enum run_memory memory = run->route->memory;
    return RECURD_INIT(recurd_advance_args, .layer = layer, .sequences = run->sequences,
                       .sequence_count = run->batch, .cu_seqlens = run->host_lists,
                       .inputs = run->inputs, .input_count = STAGE_INPUTS,
                       .output = output_of(run, layer), .output_bytes = run->output_bytes,
                       .path = memory == RUN_OWN_HOST ? RECURD_PATH_INLINE : RECURD_PATH_SHARED,
                       .stream = memory == RUN_DEVICE_BUFFER ? run->stage->stream->native : NULL);
}

static recurd_ops_args kernels_for(const struct run *run)
{
    const struct stage *stage = run->stage;
    return RECURD_INIT(recurd_ops_args, .op = op_describe(stage->shape.kind)->name,
                       .device = device_describe(stage->device)->id,
                       .stream = stage->stream->native, .cu_seqlens = run->lists,
                       .shortest = run->length, .longest = run->length);
}

/* Stands for an engine's other layers: a real kernel, of one token and one head, with no state. */
static recurd_status queue_callers_kernel(const struct run *run, struct error *error)
{
    recurd_tensor inputs[OP_V + 1];
    for (int i = 0; i <= OP_V; i++) {
        inputs[i] = run->inputs[i];
        inputs[i].shape[0] = inputs[i].shape[1] = 1;
    }
    recurd_ops_args args = kernels_for(run);
    args.inputs = inputs;
    args.input_count = OP_V + 1;
    args.sequence_count = 1;
    args.output = run->scratch;
    args.output_bytes = RUN_SCRATCH_BYTES;
    return visit_check(recurd_ops_advance(&args), error);
}

static recurd_status step_by_requests(struct run *run, struct error *error)
{
    for (int32_t layer = 0; layer < run->stage->layers; layer++) {
        const recurd_advance_args args = request_for(run, layer);
        if ((args.stream && queue_callers_kernel(run, error)) ||
            visit_check(recurd_advance(&args), error))
            return error->status;
    }
    return RECURD_OK;
}

static recurd_status step_pipelined(struct run *run, struct error *error)
{
    recurd_call *calls[VISIT_MAX_LAYERS];
    recurd_status status = RECURD_OK;
    int32_t sent = 0;
    while (sent < run->stage->layers && !status) {
        const recurd_advance_args args = request_for(run, sent);
        status = visit_check(recurd_submit(&args, &calls[sent]), error);
        sent += !status;
    }
    for (int32_t i = 0; i < sent; i++) {
        const recurd_status outcome = recurd_wait(calls[i]);
        status = status ? status : visit_check(outcome, error);
    }
    return status;
}

static recurd_status step_in_one_request(struct run *run, struct error *error)
{
    recurd_advance_args layers[VISIT_MAX_LAYERS];
    for (int32_t layer = 0; layer < run->stage->layers; layer++)
        layers[layer] = request_for(run, layer);
    recurd_call *call = NULL;
    if (visit_check(recurd_submit_many(layers, run->stage->layers, &call), error))
        return error->status;
    return visit_check(recurd_wait(call), error);
}

static recurd_status step_attached(struct run *run, struct error *error)
{
    const struct stage *stage = run->stage;
    for (int32_t layer = 0; layer < stage->layers; layer++) {
        const recurd_launch_args args =
            RECURD_INIT(recurd_launch_args, .layer = layer, .slots = run->lists + run->batch + 1,
                        .sequence_count = run->batch, .cu_seqlens = run->lists,
                        .shortest = run->length, .longest = run->length, .inputs = run->inputs,
                        .input_count = STAGE_INPUTS, .output = output_of(run, layer),
                        .output_bytes = run->output_bytes, .stream = stage->stream->native);
        if (visit_check(recurd_launch(stage->attachment, &args), error))
            return error->status;
    }
    return RECURD_OK;
}

/* The least that the kernels can be asked to do: no slots, no slot table and no positions. */
static recurd_status step_private(struct run *run, struct error *error)
{
    const struct tensor state = op_state(&run->stage->shape);
    recurd_ops_args args = kernels_for(run);
    args.inputs = run->inputs;
    args.input_count = STAGE_INPUTS;
    args.sequence_count = run->batch;
    args.output_bytes = run->output_bytes;
    args.workspace = run->scratch;
    args.workspace_bytes = RUN_SCRATCH_BYTES;
    for (int32_t layer = 0; layer < run->stage->layers; layer++) {
        args.output = output_of(run, layer);
        args.initial_states = args.final_states =
            run->states + tensor_elements(&state) * run->batch * layer;
        if (visit_check(recurd_ops_advance(&args), error))
            return error->status;
    }
    return RECURD_OK;
}

const struct route decode_routes[DECODE_ROUTE_COUNT] = {
    [DECODE_INLINE] = {"inline", "inline", RUN_OWN_HOST, RUN_SERVED, false, step_by_requests},
    [DECODE_SHARED_HOST] = {"shared_host", "shared, host buffer", RUN_HOST_BUFFER, RUN_SERVED,
                            false, step_by_requests},
    [DECODE_SHARED_DEVICE] = {"shared_device", "shared, device buffer", RUN_DEVICE_BUFFER,
                              RUN_SERVED, false, step_by_requests},
    [DECODE_ATTACHED] = {"attached", "attached", RUN_OWN_DEVICE, RUN_LEASED, false, step_attached},
    [DECODE_ATTACHED_GRAPH] = {"attached_graph", "attached, in a graph", RUN_OWN_DEVICE, RUN_LEASED,
                               true, step_attached},
    [DECODE_PRIVATE_GRAPH] = {"private_graph", "private memory, in a graph", RUN_OWN_DEVICE,
                              RUN_PRIVATE, true, step_private},
};

const struct route prefill_routes[PREFILL_ROUTE_COUNT] = {
    [PREFILL_PRIVATE_GRAPH] = {"private_graph", "private memory, in a graph", RUN_OWN_DEVICE,
                               RUN_PRIVATE, true, step_private},
    [PREFILL_PIPELINED] = {"pipelined", "shared, a request a layer", RUN_DEVICE_BUFFER, RUN_SERVED,
                           false, step_pipelined},
    [PREFILL_ONE_REQUEST] = {"one_request", "shared, all in one request", RUN_DEVICE_BUFFER,
                             RUN_SERVED, false, step_in_one_request},
};

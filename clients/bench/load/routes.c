#include "clients/bench/load/routes.h"

#include "clients/bench/harness/program.h"
#include "clients/bench/harness/timing.h"
#include "clients/bench/harness/verifier.h"
#include "protocol/base/clock.h"

#include <inttypes.h>
#include <math.h>
#include <recurd/ops.h>
#include <stdlib.h>

enum {
    SCRATCH_BYTES = 48 << 20,
    BURST_US = 5000,
    BUDGET_US = 80000,
    FEWEST_SAMPLES = 3,
    MOST_SAMPLES = 15
};

/* Each layer has an output of its own, and all have the same inputs. */
struct run {
    struct route_measurement *measurement;
    struct connection connection;
    int32_t layers;

    /* On the device, for recurd_ops_advance(). */
    char *states; /* [layers, batch, ...] */
    int32_t *cu_seqlens;
    void *scratch;

    struct device_graph *graph;
    int64_t steps;
};

/* Steps */

/* What the calls of recurd_ops_advance() share. */
static recurd_ops_args ops_args(const struct run *run, const struct device_stream *stream)
{
    const struct connection *connection = &run->connection;
    return RECURD_INIT(recurd_ops_args,
                       .op = op_describe(connection->session->model.shape.kind)->name,
                       .device = device_describe(stream->device)->id, .stream = stream->native,
                       .cu_seqlens = run->cu_seqlens, .shortest = connection->length,
                       .longest = connection->length);
}

/* With tensors in a device buffer, the daemon waits for the caller's stream. */
static recurd_advance_args request_on(const struct run *run, int32_t layer,
                                      const struct device_stream *stream)
{
    recurd_advance_args request = connection_request(&run->connection, layer, layer);
    request.stream = stream->native;
    return request;
}

static recurd_status step_by_layers(void *context, struct device_stream *stream,
                                    struct error *error)
{
    struct run *run = context;
    (void)stream;
    for (int32_t layer = 0; layer < run->layers; layer++)
        if (connection_send(&run->connection, layer, layer, error))
            return error->status;
    return RECURD_OK;
}

/* A real kernel, of one token and one head with no state, stands for an engine's other layers. */
static recurd_status step_between_kernels(void *context, struct device_stream *stream,
                                          struct error *error)
{
    const struct run *run = context;
    recurd_tensor inputs[OP_V + 1];
    for (int i = 0; i <= OP_V; i++) {
        inputs[i] = run->connection.tensors[i];
        inputs[i].shape[0] = inputs[i].shape[1] = 1;
    }
    recurd_ops_args kernel = ops_args(run, stream);
    kernel.inputs = inputs;
    kernel.input_count = OP_V + 1;
    kernel.sequence_count = 1;
    kernel.output = run->scratch;
    kernel.output_bytes = SCRATCH_BYTES;
    for (int32_t layer = 0; layer < run->layers; layer++) {
        const recurd_advance_args request = request_on(run, layer, stream);
        if (check_call(recurd_ops_advance(&kernel), error) ||
            check_call(recurd_advance(&request), error))
            return error->status;
    }
    return RECURD_OK;
}

static recurd_status step_pipelined(void *context, struct device_stream *stream,
                                    struct error *error)
{
    const struct run *run = context;
    recurd_call *calls[MODEL_MAX_LAYERS];
    recurd_status status = RECURD_OK;
    int32_t sent = 0;
    while (sent < run->layers && !status) {
        const recurd_advance_args request = request_on(run, sent, stream);
        status = check_call(recurd_submit(&request, &calls[sent]), error);
        sent += !status;
    }
    for (int32_t i = 0; i < sent; i++) {
        const recurd_status result = recurd_wait(calls[i]);
        status = status ? status : check_call(result, error);
    }
    return status;
}

static recurd_status step_in_one_request(void *context, struct device_stream *stream,
                                         struct error *error)
{
    const struct run *run = context;
    recurd_advance_args requests[MODEL_MAX_LAYERS];
    for (int32_t layer = 0; layer < run->layers; layer++)
        requests[layer] = request_on(run, layer, stream);
    recurd_call *call = NULL;
    if (check_call(recurd_submit_many(requests, run->layers, &call), error))
        return error->status;
    return check_call(recurd_wait(call), error);
}

static size_t layer_state_bytes(const struct run *run)
{
    return op_layout(&run->connection.session->model.shape).state.bytes * run->measurement->batch;
}

/* The least that the kernels can be asked to do: no slots, no slot table and no positions. */
static recurd_status step_private(void *context, struct device_stream *stream, struct error *error)
{
    const struct run *run = context;
    const recurd_advance_args *request = &run->connection.request;
    recurd_ops_args args = ops_args(run, stream);
    args.inputs = request->inputs;
    args.input_count = request->input_count;
    args.sequence_count = request->sequence_count;
    args.output_bytes = request->output_bytes;
    args.workspace = run->scratch;
    args.workspace_bytes = SCRATCH_BYTES;
    for (int32_t layer = 0; layer < run->layers; layer++) {
        args.output = connection_request(&run->connection, layer, layer).output;
        args.initial_states = args.final_states =
            (void *)(run->states + layer * layer_state_bytes(run));
        if (check_call(recurd_ops_advance(&args), error))
            return error->status;
    }
    return RECURD_OK;
}

const struct route decode_routes[DECODE_ROUTE_COUNT] = {
    {"inline", "inline", PATH_INLINE, false, step_by_layers},
    {"shared_host", "shared, host buffer", PATH_SHARED, false, step_by_layers},
    {"shared_device", "shared, device buffer", PATH_SHARED_DEVICE, false, step_between_kernels},
    {"attached", "attached", PATH_ATTACHED, false, step_by_layers},
    {"attached_graph", "attached, in a graph", PATH_ATTACHED, true, step_by_layers},
    {"private_graph", "private memory, in a graph", PATH_PRIVATE, true, step_private},
};

const struct route prefill_routes[PREFILL_ROUTE_COUNT] = {
    {"private_graph", "private memory, in a graph", PATH_PRIVATE, true, step_private},
    {"pipelined", "shared, a request a layer", PATH_SHARED_DEVICE, false, step_pipelined},
    {"one_request", "shared, all in one request", PATH_SHARED_DEVICE, false, step_in_one_request},
};

/* Measuring */

static recurd_status set_up(struct run *run, struct error *error)
{
    const struct route *route = run->measurement->route;
    struct connection *connection = &run->connection;
    struct queue *queue = &connection->queue;
    if (connection_open(connection, connection->session->url, error))
        return error->status;
    for (int32_t i = 0; route->path != PATH_PRIVATE && i < connection->sequence_count; i++) {
        const struct sequence_id id = session_sequence_id(connection->session, 0, i);
        if (check_call(
                recurd_open(connection->model, id.text, RECURD_OPEN_NEW, &connection->sequences[i]),
                error) ||
            connection_lease(connection, i, error))
            return error->status;
    }
    if (route->path == PATH_PRIVATE)
        run->states = queue_alloc(queue, NULL, run->layers * layer_state_bytes(run));
    connection_select(connection, 0, connection->sequence_count, run->measurement->length, 0);
    if (queue->stream) {
        run->scratch = queue_alloc(queue, NULL, SCRATCH_BYTES);
        run->cu_seqlens = queue_alloc(queue, connection->lists,
                                      (connection->sequence_count + 1) * sizeof(int32_t));
    }
    if (connection_wait(connection, error))
        return error->status;
    return route->in_graph ? queue_record(queue, route->step, run, &run->graph, error) : RECURD_OK;
}

/* Takes steps one after the other, as an engine would, and waits for the last. */
static recurd_status take_steps(struct run *run, int32_t count, double *step_us,
                                struct error *error)
{
    const struct route *route = run->measurement->route;
    struct device_stream *stream = run->connection.queue.stream;
    const int64_t start_ns = clock_now_ns();
    for (int32_t i = 0; i < count; i++, run->steps++)
        if (program_check_stopping(error) ||
            (run->graph ? device_graph_launch(run->graph, stream, error)
                        : route->step(run, stream, error)))
            return error->status;

    /* A request ends with the daemon's reply, and an event would give this process a GPU turn. */
    if ((route->path == PATH_ATTACHED || route->path == PATH_PRIVATE) &&
        connection_wait(&run->connection, error))
        return error->status;
    *step_us = 1e-3 * (double)(clock_now_ns() - start_ns) / fmax(count, 1);
    return RECURD_OK;
}

/* Checks the last head, sequence and layer after two steps, so that a stored state counts too. */
static recurd_status check_outputs(struct run *run, struct error *error)
{
    const struct session *session = run->connection.session;
    const int32_t last = run->measurement->batch - 1;
    const int32_t length = run->measurement->length;
    char *outputs = program_alloc(length, session->inputs.output_row_bytes);
    struct accuracy accuracy = {0};
    double untimed_us;
    const bool failed = take_steps(run, 2, &untimed_us, error) ||
                        connection_fetch(&run->connection, run->layers - 1, last, outputs, error);
    if (!failed) {
        struct verifier verifier =
            verifier_begin(&session->inputs, 0, session->model.shape.value_heads - 1);
        verifier_follow(&verifier, last * length, length, NULL, NULL);
        verifier_follow(&verifier, last * length, length, outputs, &accuracy);
        verifier_end(&verifier);
    }
    free(outputs);
    run->measurement->output_error = accuracy_error(&accuracy);
    return failed ? error->status : verifier_judge(&accuracy, session->model.dtype, error);
}

static recurd_status time_steps(struct run *run, struct error *error)
{
    double step_us[MOST_SAMPLES];
    double rough_us = 0;
    if (take_steps(run, 1, &rough_us, error))
        return error->status;
    const int32_t burst = (int32_t)ceil(BURST_US / fmax(rough_us, 1));
    const int samples =
        (int)fmin(fmax(BUDGET_US / (burst * rough_us), FEWEST_SAMPLES), MOST_SAMPLES);
    for (int i = 0; i < samples; i++)
        if (take_steps(run, burst, &step_us[i], error))
            return error->status;
    run->measurement->layer_us = timing_median(step_us, samples) / run->layers;
    return take_steps(run, run->measurement->extra_steps, &rough_us, error);
}

struct position_count {
    int64_t position;
    int32_t count; /* of the sequences that have every layer there */
};

static bool count_position(void *context, const recurd_sequence_info *info)
{
    struct position_count *right = context;
    right->count += info->whole && info->position == right->position;
    return true;
}

static recurd_status check_positions(struct run *run, struct error *error)
{
    const struct session *session = run->connection.session;
    struct position_count right = {run->steps * run->measurement->length};
    if (connection_end_leases(&run->connection, error) ||
        check_call(recurd_list(session->client, session->name, count_position, &right), error))
        return error->status;
    if (right.count != run->measurement->batch)
        return error_set(error, RECURD_STALE,
                         "the daemon has only %d of %d sequences at position %" PRId64, right.count,
                         run->measurement->batch, right.position);
    run->measurement->position = right.position;
    return RECURD_OK;
}

recurd_status route_measure(struct session *session, struct route_measurement *measurement,
                            struct error *error)
{
    const enum path path = measurement->route->path;
    const int32_t batch = measurement->batch;
    const int32_t layers = session->model.layers;
    struct run run = {
        measurement, {session, path, batch, batch * measurement->length, layers}, layers};
    const bool failed = set_up(&run, error) || check_outputs(&run, error) ||
                        time_steps(&run, error) ||
                        (path != PATH_PRIVATE && check_positions(&run, error));
    if (failed && error->status == RECURD_TIMEOUT)
        return RECURD_TIMEOUT; /* work may still be running, so nothing can be freed */

    struct error consequence;
    connection_wait(&run.connection, &consequence);
    device_graph_destroy(run.graph);
    connection_close(&run.connection);
    session_delete(session, session->client, 0, path == PATH_PRIVATE ? 0 : batch);
    return failed ? error->status : RECURD_OK;
}

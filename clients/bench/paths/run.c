#include "clients/bench/paths/run.h"

#include "clients/bench/kernels/timing.h"
#include "protocol/base/clock.h"
#include "protocol/base/size.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum {
    ALIGNMENT = 256,
    CHECKED_STEPS = 2, /* so that the outputs depend on a state that was stored */
    BURST_US = 5000,
    BUDGET_US = 80000,
    FEWEST_SAMPLES = 3,
    MOST_SAMPLES = 15
};

/* Setting up. */

static recurd_status allocate_tensors(struct run *run, size_t bytes, struct error *error)
{
    const enum run_memory memory = run->route->memory;
    if (memory == RUN_OWN_DEVICE)
        return device_alloc(run->stage->device, DEVICE_MEMORY_LOCAL, bytes, &run->tensors, error);
    if (memory == RUN_OWN_HOST) {
        run->tensors = calloc(1, bytes);
        return run->tensors ? RECURD_OK
                            : error_set(error, RECURD_NO_MEMORY, "no memory for tensors");
    }
    if (visit_check(recurd_buffer_create(run->stage->client,
                                         memory == RUN_HOST_BUFFER ? RECURD_MEMORY_HOST
                                                                   : RECURD_MEMORY_DEVICE,
                                         bytes, &run->buffer),
                    error))
        return error->status;
    run->tensors = recurd_buffer_data(run->buffer);
    return RECURD_OK;
}

static recurd_status place_tensors(struct run *run, struct error *error)
{
    struct stage *stage = run->stage;
    const struct op_descriptor *op = op_describe(stage->shape.kind);
    const int64_t tokens = (int64_t)run->batch * run->length;
    size_t bytes[STAGE_INPUTS];
    size_t input_bytes = 0;
    for (int i = 0; i < STAGE_INPUTS; i++) {
        struct tensor tensor = op_expect(&op->tensors[i], &stage->shape, tokens);
        tensor.dtype = stage->inputs[op->tensors[i].input].dtype;
        run->inputs[i] = RECURD_INIT(recurd_tensor, .name = op->tensors[i].name,
                                     .dtype = tensor.dtype, .rank = tensor.rank);
        memcpy(run->inputs[i].shape, tensor.shape, sizeof tensor.shape);
        bytes[i] = tensor_bytes(&tensor);
        input_bytes += size_round_up(bytes[i], ALIGNMENT);
    }
    run->output_bytes = bytes[OP_V];
    run->output_stride = size_round_up(run->output_bytes, ALIGNMENT);
    if (allocate_tensors(run, input_bytes + stage->layers * run->output_stride, error))
        return error->status;

    char *next = run->tensors;
    for (int i = 0; i < STAGE_INPUTS; next += size_round_up(bytes[i++], ALIGNMENT)) {
        run->inputs[i].data = next;
        if (stage_copy(stage, next, stage->inputs[op->tensors[i].input].data, bytes[i], error))
            return error->status;
    }
    run->outputs = next;
    if (run->route->memory != RUN_OWN_DEVICE)
        return RECURD_OK;
    /* An earlier run's outputs may still be there. */
    return device_fill(stage->stream, next, 0, stage->layers * run->output_stride, error);
}

static recurd_status open_sequences(struct run *run, int32_t *slots, struct error *error)
{
    struct stage *stage = run->stage;
    for (int32_t i = 0; i < run->batch; i++) {
        char id[VISIT_NAME_BYTES + 16];
        snprintf(id, sizeof id, "%s/%d", stage->name, i);
        if (visit_check(recurd_open(stage->model, id, RECURD_OPEN_NEW, &run->sequences[i]), error))
            return error->status;
        run->opened++;
        if (run->route->states == RUN_LEASED &&
            visit_check(recurd_lease(stage->attachment, run->sequences[i], &slots[i]), error))
            return error->status;
    }
    return RECURD_OK;
}

static recurd_status allocate_states(struct run *run, struct error *error)
{
    struct stage *stage = run->stage;
    const struct tensor state = op_state(&stage->shape);
    const size_t bytes = tensor_bytes(&state) * stage->layers * run->batch;
    if (device_alloc(stage->device, DEVICE_MEMORY_LOCAL, bytes, (void **)&run->states, error))
        return error->status;
    return device_fill(stage->stream, run->states, 0, bytes, error);
}

static recurd_status place_batch(struct run *run, struct error *error)
{
    struct stage *stage = run->stage;
    const size_t list_bytes = (2 * (size_t)run->batch + 1) * sizeof(int32_t);
    run->sequences = calloc(run->batch, sizeof(recurd_sequence *));
    run->host_lists = calloc(1, list_bytes);
    if (!run->sequences || !run->host_lists)
        return error_set(error, RECURD_NO_MEMORY, "no memory for %d sequences", run->batch);
    int32_t *slots = run->host_lists + run->batch + 1;
    for (int32_t i = 0; i < run->batch; i++) {
        run->host_lists[i + 1] = (i + 1) * run->length;
        slots[i] = i;
    }
    if ((run->route->states == RUN_PRIVATE ? allocate_states(run, error)
                                           : open_sequences(run, slots, error)) ||
        device_alloc(stage->device, DEVICE_MEMORY_LOCAL, RUN_SCRATCH_BYTES, &run->scratch, error) ||
        device_alloc(stage->device, DEVICE_MEMORY_LOCAL, list_bytes, (void **)&run->lists, error))
        return error->status;
    return stage_copy(stage, run->lists, run->host_lists, list_bytes, error);
}

static recurd_status record(struct run *run, struct error *error)
{
    struct error consequence;
    if (device_graph_begin(run->stage->stream, error))
        return error->status;
    const recurd_status status = run->route->step(run, error);
    const recurd_status ended =
        device_graph_end(run->stage->stream, &run->graph, status ? &consequence : error);
    return status ? status : ended;
}

/* Measuring. */

/* Takes steps one after the other, as an engine would, and waits for the last. */
static recurd_status take_steps(struct run *run, int32_t count, double *step_us,
                                struct error *error)
{
    const int64_t start_ns = clock_now_ns();
    for (int32_t i = 0; i < count; i++, run->steps++) {
        if (visit_stopping)
            return error_set(error, RECURD_UNAVAILABLE, "interrupted");
        if (run->graph ? device_graph_launch(run->graph, run->stage->stream, error)
                       : run->route->step(run, error))
            return error->status;
    }
    /* The daemon's reply is the end of a served step, and an event would give the GPU a turn. */
    if (run->route->states != RUN_SERVED && stage_wait(run->stage, error))
        return error->status;
    *step_us = 1e-3 * (double)(clock_now_ns() - start_ns) / fmax(count, 1);
    return RECURD_OK;
}

/* The sample is the last layer of the last sequence. */
static recurd_status check_outputs(struct run *run, double *relative_error, struct error *error)
{
    struct stage *stage = run->stage;
    const size_t bytes = run->output_bytes / run->batch;
    const char *last =
        run->outputs + (stage->layers - 1) * run->output_stride + run->output_bytes - bytes;
    char *outputs = malloc(bytes);
    if (!outputs)
        return error_set(error, RECURD_NO_MEMORY, "no memory to check the outputs");
    const bool failed = stage_copy(stage, outputs, last, bytes, error) ||
                        stage_check(stage, (run->batch - 1) * run->length, run->length,
                                    CHECKED_STEPS, outputs, relative_error, error);
    free(outputs);
    return failed ? error->status : RECURD_OK;
}

static recurd_status time_steps(struct run *run, double *layer_us, struct error *error)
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
    *layer_us = timing_median(step_us, samples) / run->stage->layers;
    return RECURD_OK;
}

static recurd_status end_leases(struct run *run, struct error *error)
{
    const struct stage *stage = run->stage;
    recurd_status status = RECURD_OK;
    for (int32_t i = 0; run->route->states == RUN_LEASED && i < run->opened && !status; i++)
        status = recurd_end_lease(stage->attachment, run->sequences[i], stage->stream->native);
    return visit_check(status, error);
}

struct census {
    int64_t position;
    int32_t right;
};

static bool count_right(void *context, const recurd_sequence_info *info)
{
    struct census *census = context;
    census->right += info->whole && info->position == census->position;
    return true;
}

static recurd_status check_positions(struct run *run, int64_t *position, struct error *error)
{
    struct census census = {.position = run->steps * run->length};
    if (visit_check(recurd_list(run->stage->client, run->stage->name, count_right, &census), error))
        return error->status;
    if (census.right != run->batch)
        return error_set(error, RECURD_STALE,
                         "the daemon has only %d of %d sequences at position %" PRId64,
                         census.right, run->batch, census.position);
    *position = census.position;
    return RECURD_OK;
}

static void clean_up(struct run *run)
{
    struct stage *stage = run->stage;
    for (int32_t i = 0; i < run->opened; i++) {
        recurd_delete(stage->client, recurd_sequence_id(run->sequences[i]));
        recurd_sequence_release(run->sequences[i]);
    }
    device_graph_destroy(run->graph);
    if (run->buffer)
        recurd_buffer_free(run->buffer);
    else if (run->route->memory == RUN_OWN_DEVICE)
        device_free(stage->device, DEVICE_MEMORY_LOCAL, run->tensors);
    else
        free(run->tensors);
    device_free(stage->device, DEVICE_MEMORY_LOCAL, run->states);
    device_free(stage->device, DEVICE_MEMORY_LOCAL, run->scratch);
    device_free(stage->device, DEVICE_MEMORY_LOCAL, run->lists);
    free(run->host_lists);
    free(run->sequences);
}

recurd_status run_measure(struct run *run, struct run_result *result, struct error *error)
{
    struct error consequence;
    double untimed_us;
    *result = (struct run_result){0};
    bool failed = place_tensors(run, error) || place_batch(run, error) ||
                  (run->route->graph && record(run, error)) ||
                  take_steps(run, CHECKED_STEPS, &untimed_us, error) ||
                  check_outputs(run, &result->output_error, error) ||
                  time_steps(run, &result->layer_us, error) ||
                  take_steps(run, run->extra_steps, &untimed_us, error);
    if (failed && error->status == RECURD_TIMEOUT)
        return RECURD_TIMEOUT; /* work may still be running, so nothing can be freed */
    if (failed) {
        stage_wait(run->stage, &consequence);
        end_leases(run, &consequence);
    } else if (run->route->states != RUN_PRIVATE) {
        failed = end_leases(run, error) || check_positions(run, &result->position, error);
    }
    clean_up(run);
    return failed ? error->status : RECURD_OK;
}

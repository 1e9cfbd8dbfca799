#include "clients/bench/kernels/measure.h"

#include "clients/bench/harness/report.h"
#include "clients/bench/harness/timing.h"
#include "clients/bench/kernels/check.h"

enum {
    PROFILE_RUNS = 5,
    PROFILE_TIMEOUT_MS = 600 * 1000
};

struct measurement {
    struct tensors *tensors;
    int passes; /* a case that drafts has two: the draft, and a commit of all of it */
    struct advance_plan plans[2];
    void *workspace;
    struct device_graph *graph;
};

static struct advance advance_of(const struct measurement *self, int32_t layer, int pass)
{
    struct advance advance = tensors_advance(self->tensors, layer, false);
    if (pass == 1) {
        advance.kept = advance.cu_seqlens + 1; /* no entry is less than its sequence's length */
        advance.output = NULL;
    } else if (self->passes == 2) {
        advance_make_draft(&advance.states);
    }
    return advance;
}

static recurd_status plan(struct measurement *self, struct error *error)
{
    struct tensors *tensors = self->tensors;
    for (int pass = 0; pass < self->passes; pass++) {
        const struct advance advance = advance_of(self, 0, pass);
        if (advance_plan(tensors->queue.device, &advance, tensors->settings->choice,
                         &self->plans[pass], error))
            return error->status;
        self->workspace =
            tensors_reserve(tensors, BUFFER_WORKSPACE, self->plans[pass].workspace_bytes)->device;
        if (queue_wait(&tensors->queue, error))
            return error->status;
    }
    return RECURD_OK;
}

static recurd_status launch_layers(void *context, struct device_stream *stream, struct error *error)
{
    const struct measurement *self = context;
    for (int pass = 0; pass < self->passes; pass++) {
        for (int32_t layer = 0; layer < self->tensors->layers; layer++) {
            const struct advance advance = advance_of(self, layer, pass);
            if (advance_launch(stream, &advance, &self->plans[pass], self->workspace, error))
                return error->status;
        }
    }
    return RECURD_OK;
}

static recurd_status replay(void *graph, struct device_stream *stream, struct error *error)
{
    return device_graph_launch(graph, stream, error);
}

/* The check is of the very graph that is timed. */
static recurd_status check(struct measurement *self, json_t *row, struct error *error)
{
    struct queue *queue = &self->tensors->queue;
    const struct advance last = tensors_advance(self->tensors, self->tensors->layers - 1, false);
    if (replay(self->graph, queue->stream, error) ||
        advance_fold(queue->stream, &last.shape, &last.states, last.sequences, error) ||
        queue_wait(queue, error))
        return error->status;
    return check_case(self->tensors, row, error);
}

static recurd_status time_layers(struct measurement *self, json_t *row, struct error *error)
{
    struct tensors *tensors = self->tensors;
    double total_us;
    if (timing_run_median((struct timed_work){&tensors->queue, replay, self->graph},
                          tensors->settings->samples, &total_us, error))
        return error->status;
    const double layer_us = total_us / tensors->layers;
    report_add(row, "{ss so so}", "kernel", advance_plan_name(self->plans), "time_us",
               report_real(layer_us), "gb_per_s",
               report_real(1e-3 * (double)tensors_traffic_bytes(tensors) / layer_us));
    return RECURD_OK;
}

static recurd_status profile_stages(struct measurement *self, json_t *row, struct error *error)
{
    const struct advance advance = advance_of(self, 0, 0);
    struct advance_profile profile;
    double elapsed_us[ADVANCE_MAX_STAGES][PROFILE_RUNS] = {{0}};
    for (int run = 0; run < PROFILE_RUNS; run++) {
        if (advance_profile(self->tensors->queue.stream, &advance, self->plans, self->workspace,
                            PROFILE_TIMEOUT_MS, &profile, error))
            return error->status;
        for (int i = 0; i < profile.stage_count; i++)
            elapsed_us[i][run] = profile.stages[i].elapsed_us;
    }
    json_t *stages = json_array();
    for (int i = 0; i < profile.stage_count; i++)
        json_array_append_new(stages,
                              json_pack("{ss sf}", "name", profile.stages[i].name, "time_us",
                                        timing_median(elapsed_us[i], PROFILE_RUNS)));
    report_add(row, "{s{so si si si}}", "profile", "stages", stages, "warmed_up", profile.warmed_up,
               "corrected", profile.corrected, "careful_chunks", profile.careful_chunks);
    return RECURD_OK;
}

recurd_status measure_case(struct tensors *tensors, const struct bench_case *measured, json_t *row,
                           struct error *error)
{
    const struct kernel_settings *settings = tensors->settings;
    struct measurement self = {tensors, measured->decode_layers && settings->drafts ? 2 : 1};
    const bool failed = tensors_load(tensors, measured, error) || plan(&self, error) ||
                        queue_record(&tensors->queue, launch_layers, &self, &self.graph, error) ||
                        (settings->check_heads && check(&self, row, error)) ||
                        time_layers(&self, row, error) ||
                        (settings->stages && profile_stages(&self, row, error));
    device_graph_destroy(self.graph);
    return failed ? error->status : RECURD_OK;
}

struct copy {
    char *memory;
    size_t bytes;
};

/* Not in a graph, where the driver may give the copy to a slower engine. */
static recurd_status copy_half(void *context, struct device_stream *stream, struct error *error)
{
    const struct copy *copy = context;
    return device_copy(stream, copy->memory + copy->bytes, copy->memory, copy->bytes, error);
}

recurd_status measure_copy_rate(struct tensors *tensors, double *gb_per_s, struct error *error)
{
    struct queue *queue = &tensors->queue;
    const bool on_gpu = device_describe(queue->device)->kind == DEVICE_CUDA;
    const size_t bytes = (size_t)(on_gpu ? 2048 : 256) << 20;
    struct copy copy = {queue_alloc(queue, NULL, 2 * bytes), bytes};
    double median_us;
    queue_fill(queue, copy.memory, 0x5a, 2 * bytes);
    if (queue_wait(queue, error) ||
        timing_run_median((struct timed_work){queue, copy_half, &copy}, tensors->settings->samples,
                          &median_us, error))
        return error->status;
    *gb_per_s = 2e-3 * (double)bytes / median_us;
    queue_free(queue, copy.memory);
    return RECURD_OK;
}

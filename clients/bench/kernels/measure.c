#include "clients/bench/kernels/measure.h"

#include "clients/bench/kernels/timing.h"

enum {
    PROFILE_RUNS = 5,
    PROFILE_TIMEOUT_MS = 600 * 1000
};

/* A case that drafts is two advances: the draft, and a commit of all of it. */
static int passes_of(const struct workbench *bench, const struct bench_case *measured)
{
    return measured->decode_layers > 0 && bench->settings->drafts > 0 ? 2 : 1;
}

static struct advance advance_of(const struct workbench *bench, const struct bench_case *measured,
                                 int32_t layer, int pass)
{
    struct advance advance = workbench_advance(bench, measured, layer, false);
    if (pass == 1) {
        advance.kept = advance.cu_seqlens + 1; /* none of which is less than its own length */
        advance.output = NULL;
    } else if (passes_of(bench, measured) == 2) {
        advance_make_draft(&advance.states);
    }
    return advance;
}

static recurd_status plan_passes(struct workbench *bench, const struct bench_case *measured,
                                 struct advance_plan *plans, struct error *error)
{
    for (int pass = 0; pass < passes_of(bench, measured); pass++) {
        const struct advance advance = advance_of(bench, measured, 0, pass);
        if (advance_plan(bench->device, &advance, bench->settings->choice, &plans[pass], error) !=
                RECURD_OK ||
            workbench_reserve_workspace(bench, plans[pass].workspace_bytes, error) != RECURD_OK)
            return error->status;
    }
    return RECURD_OK;
}

static recurd_status launch_layers(struct workbench *bench, const struct bench_case *measured,
                                   int32_t layers, const struct advance_plan *plans,
                                   struct error *error)
{
    for (int pass = 0; pass < passes_of(bench, measured); pass++)
        for (int32_t layer = 0; layer < layers; layer++) {
            const struct advance advance = advance_of(bench, measured, layer, pass);
            if (advance_launch(bench->stream, &advance, &plans[pass],
                               bench->stocks[STOCK_WORKSPACE].device, error) != RECURD_OK)
                return error->status;
        }
    return RECURD_OK;
}

static recurd_status record(struct workbench *bench, const struct bench_case *measured,
                            int32_t layers, const struct advance_plan *plans,
                            struct device_graph **graph, struct error *error)
{
    if (device_graph_begin(bench->stream, error) != RECURD_OK)
        return error->status;
    if (launch_layers(bench, measured, layers, plans, error) == RECURD_OK)
        return device_graph_end(bench->stream, graph, error);

    struct error consequence;
    if (device_graph_end(bench->stream, graph, &consequence) == RECURD_OK)
        device_graph_destroy(*graph);
    return error->status;
}

static recurd_status queue_graph(void *graph, struct device_stream *stream, struct error *error)
{
    return device_graph_launch(graph, stream, error);
}

/* The check is of the very graph that is timed. */
static recurd_status check_and_time(struct workbench *bench, const struct bench_case *measured,
                                    int32_t layers, struct device_graph *graph,
                                    struct measurement *measurement, struct error *error)
{
    const struct advance last = workbench_advance(bench, measured, layers - 1, false);
    if (bench->settings->check_heads > 0 &&
        (device_graph_launch(graph, bench->stream, error) != RECURD_OK ||
         advance_fold(bench->stream, &last.shape, &last.states, last.sequences, error) !=
             RECURD_OK ||
         workbench_wait(bench, error) != RECURD_OK ||
         check_layer(bench, measured, layers - 1, &measurement->check, error) != RECURD_OK))
        return error->status;

    double total_us = 0;
    if (timing_measure(bench, (struct timed_work){queue_graph, graph}, &total_us, error) !=
        RECURD_OK)
        return error->status;
    measurement->time_us = total_us / layers;
    measurement->gb_per_s =
        1e-3 * (double)workbench_traffic_bytes(bench, measured) / measurement->time_us;
    return RECURD_OK;
}

static recurd_status profile_stages(struct workbench *bench, const struct advance *advance,
                                    const struct advance_plan *plan,
                                    struct advance_profile *profile, struct error *error)
{
    double elapsed_us[ADVANCE_MAX_STAGES][PROFILE_RUNS] = {{0}};
    for (int run = 0; run < PROFILE_RUNS; run++) {
        if (advance_profile(bench->stream, advance, plan, bench->stocks[STOCK_WORKSPACE].device,
                            PROFILE_TIMEOUT_MS, profile, error) != RECURD_OK)
            return error->status;
        for (int stage = 0; stage < profile->stage_count; stage++)
            elapsed_us[stage][run] = profile->stages[stage].elapsed_us;
    }
    for (int stage = 0; stage < profile->stage_count; stage++)
        profile->stages[stage].elapsed_us = timing_median(elapsed_us[stage], PROFILE_RUNS);
    return RECURD_OK;
}

recurd_status measure_case(struct workbench *bench, const struct bench_case *measured,
                           struct measurement *measurement, struct error *error)
{
    const struct advance first = advance_of(bench, measured, 0, 0);
    const int32_t layers = measured->decode_layers ? measured->decode_layers : 1;
    struct advance_plan plans[2];
    struct device_graph *graph = NULL;
    if (plan_passes(bench, measured, plans, error) != RECURD_OK ||
        workbench_load(bench, measured, error) != RECURD_OK ||
        record(bench, measured, layers, plans, &graph, error) != RECURD_OK)
        return error->status;

    *measurement = (struct measurement){.kernel = advance_plan_name(plans)};
    const recurd_status status = check_and_time(bench, measured, layers, graph, measurement, error);
    device_graph_destroy(graph);
    if (status != RECURD_OK || !bench->settings->stages)
        return status;
    return profile_stages(bench, &first, plans, &measurement->profile, error);
}

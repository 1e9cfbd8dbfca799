/* Which stages a run has: one, a comparison, or a sweep. */
#include "clients/bench/load/stage.h"

#include <math.h>

enum {
    SWEEP_STEPS = 6 /* halvings, so the rate is found to 2% of the capacity */
};

static const double sweep_ceiling = 1.25; /* times the closed loop's rate */
static const double unserved_share = 0.01;

struct run {
    struct inputs *inputs;
    recurd_client *client;
    json_t *stages;
    json_t *latest;
};

static recurd_status run_stage(struct run *run, struct load_stage stage, struct error *error)
{
    const recurd_status status =
        load_stage_run(&stage, run->inputs, run->client, &run->latest, error);
    if (run->latest)
        json_array_append_new(run->stages, run->latest);
    return status;
}

static double p99_us(const json_t *stage, const char *key)
{
    return visit_figure(json_object_get(stage, key), "p99");
}

static bool is_within(const json_t *stage, const char *key, double target_s)
{
    return target_s == 0 || (p99_us(stage, key) > 0 && p99_us(stage, key) <= target_s * 1e6);
}

/* A refused request was sent again, and has counted in the latency. */
static bool has_failures(const json_t *stage)
{
    const json_t *errors = json_object_get(stage, "errors");
    const int refusals = !!json_object_get(errors, "busy") + !!json_object_get(errors, "expired");
    return json_object_size(errors) > (size_t)refusals;
}

static bool meets_targets(const struct load *load, const json_t *stage)
{
    return is_within(stage, "step_us", load->step_target_s) &&
           is_within(stage, "first_output_us", load->first_target_s) && !has_failures(stage) &&
           visit_figure(stage, "unserved") <= unserved_share * visit_figure(stage, "turns");
}

/* A closed loop gives the capacity. The search lies below that, and the overload at twice it. */
static recurd_status sweep(struct run *run, json_t *report, struct error *error)
{
    const struct load *load = run->inputs->load;
    if (run_stage(run, (struct load_stage){"capacity"}, error))
        return error->status;
    const double capacity = visit_figure(run->latest, "turns_per_s");
    double peak = visit_figure(run->latest, "goodput");
    double met = 0;
    double missed = sweep_ceiling * capacity;
    json_t *best = NULL;
    for (int i = 0; i < SWEEP_STEPS && capacity > 0 && !visit_stopping; i++) {
        const double rate = (met + missed) / 2;
        if (run_stage(run, (struct load_stage){"search", rate, load->idle_s}, error))
            return error->status;
        const bool meets = meets_targets(load, run->latest);
        json_object_set_new(run->latest, "meets_targets", json_boolean(meets));
        *(meets ? &met : &missed) = rate;
        best = meets ? run->latest : best;
        peak = fmax(peak, visit_figure(run->latest, "goodput"));
    }
    json_t *overload = NULL;
    if (peak > 0 && !visit_stopping) {
        if (run_stage(run, (struct load_stage){"overload", 2 * capacity, load->idle_s}, error))
            return error->status;
        overload = json_real(visit_figure(run->latest, "goodput") / peak);
    }
    json_object_set_new(report, "sweep",
                        json_pack("{sf sf sf so? sf so?}", "step_target_us",
                                  load->step_target_s * 1e6, "first_target_us",
                                  load->first_target_s * 1e6, "capacity", capacity, "rate",
                                  best ? json_real(met) : NULL, "peak_goodput", peak,
                                  "overload_goodput_share", overload));
    json_object_update(report, best ? best : json_array_get(run->stages, 0));
    json_object_set_new(report, "ok", json_boolean(best));
    return RECURD_OK;
}

static recurd_status run_once(struct run *run, json_t *report, struct error *error)
{
    const struct load *load = run->inputs->load;
    if (load->compare_alone &&
        run_stage(run, (struct load_stage){"alone", load->rate, .without_prefills = true}, error))
        return error->status;
    const json_t *alone = run->latest;
    const char *name = load_workloads[load->workload];
    if (run_stage(run, (struct load_stage){name, load->rate, load->idle_s}, error))
        return error->status;
    json_object_update(report, run->latest);
    json_object_set_new(report, "ok",
                        json_boolean(!has_failures(run->latest) && !has_failures(alone)));
    if (alone)
        json_object_set_new(report, "added_p99_us",
                            json_real(p99_us(run->latest, "step_us") - p99_us(alone, "step_us")));
    return RECURD_OK;
}

recurd_status load_measure(struct inputs *inputs, recurd_client *client, json_t *report,
                           struct error *error)
{
    const struct load *load = inputs->load;
    struct run run = {inputs, client, json_array()};
    json_object_update_new(report, json_pack("{ss ss}", "workload", load_workloads[load->workload],
                                             "path", load_paths[load->path]));
    const recurd_status status =
        load->sweep ? sweep(&run, report, error) : run_once(&run, report, error);
    json_object_set_new(report, "stages", run.stages);
    return status;
}

#include "clients/bench/load/workload.h"

#include "clients/bench/harness/program.h"
#include "clients/bench/load/stage.h"

#include <math.h>

enum {
    SWEEP_STEPS = 6 /* halvings, so the rate is found to 2% of the capacity */
};

static const double sweep_ceiling = 1.25; /* times the closed loop's rate */
static const double unserved_share = 0.01;
static const char *const workloads[] = {"mixed", "decode", "prefill", "chat", "trace"};
static const char *const paths[] = {"inline", "shared", "shared-device", "attached"};

struct run {
    const struct load *load;
    struct session *session;
    json_t *report;
};

/* Returns the stage's figures, which belong to the report, or NULL if it failed. */
static json_t *add_stage(const struct run *run, struct stage_plan plan, struct error *error)
{
    json_t *figures = json_object();
    json_array_append_new(json_object_get(run->report, "stages"), figures);
    return stage_run(plan, run->load, run->session, figures, error) ? NULL : figures;
}

/* A refused request is no failure: it was sent again, and has counted in the latency. */
static bool has_failures(const json_t *stage)
{
    const json_t *errors = json_object_get(stage, "errors");
    const int refusals = !!json_object_get(errors, "busy") + !!json_object_get(errors, "expired");
    return json_object_size(errors) > (size_t)refusals;
}

static bool is_within(double p99_us, double target_s)
{
    return target_s == 0 || (p99_us > 0 && p99_us <= target_s * 1e6);
}

static bool meets_targets(const struct load *load, const json_t *stage)
{
    return is_within(report_figure(stage, "step_us/p99"), load->step_target_s) &&
           is_within(report_figure(stage, "first_output_us/p99"), load->first_target_s) &&
           !has_failures(stage) &&
           report_figure(stage, "unserved") <= unserved_share * report_figure(stage, "turns");
}

/* A closed loop gives the capacity. A bisection follows, and then an overload of twice that. */
static recurd_status sweep(const struct run *run, struct error *error)
{
    const struct load *load = run->load;
    json_t *shown = add_stage(run, (struct stage_plan){"capacity"}, error);
    if (!shown)
        return error->status;
    const double capacity = report_figure(shown, "turns_per_s");
    double peak = report_figure(shown, "goodput");
    double met = 0;
    double missed = sweep_ceiling * capacity;
    for (int i = 0; i < SWEEP_STEPS && capacity > 0 && !program_stopping; i++) {
        const double rate = (met + missed) / 2;
        json_t *stage = add_stage(run, (struct stage_plan){"search", rate, load->idle_s}, error);
        if (!stage)
            return error->status;
        const bool meets = meets_targets(load, stage);
        report_add(stage, "{sb}", "meets_targets", meets);
        *(meets ? &met : &missed) = rate;
        shown = meets ? stage : shown;
        peak = fmax(peak, report_figure(stage, "goodput"));
    }
    double overload_share = NAN;
    if (peak > 0 && !program_stopping) {
        const json_t *stage =
            add_stage(run, (struct stage_plan){"overload", 2 * capacity, load->idle_s}, error);
        if (!stage)
            return error->status;
        overload_share = report_figure(stage, "goodput") / peak;
    }
    json_object_update(run->report, shown);
    report_add(run->report, "{s{sf sf sf so sf so} sb}", "sweep", "step_target_us",
               load->step_target_s * 1e6, "first_target_us", load->first_target_s * 1e6, "capacity",
               capacity, "rate", report_real(met > 0 ? met : NAN), "peak_goodput", peak,
               "overload_goodput_share", report_real(overload_share), "ok", met > 0);
    return RECURD_OK;
}

recurd_status workload_run(const struct load *load, struct session *session, json_t *report,
                           struct error *error)
{
    const struct run run = {load, session, report};
    const char *name = workloads[load->workload];
    report_add(report, "{ss ss s[]}", "workload", name, "path", paths[load->path], "stages");
    if (load->sweep)
        return sweep(&run, error);

    const struct stage_plan without = {"alone", load->rate, .without_prefills = true};
    const json_t *alone = load->compare_alone ? add_stage(&run, without, error) : NULL;
    if (load->compare_alone && !alone)
        return error->status;
    json_t *stage = add_stage(&run, (struct stage_plan){name, load->rate, load->idle_s}, error);
    if (!stage)
        return error->status;
    json_object_update(report, stage);
    report_add(report, "{sb}", "ok", !has_failures(stage) && !has_failures(alone));
    if (alone)
        report_add(report, "{sf}", "added_p99_us",
                   report_figure(stage, "step_us/p99") - report_figure(alone, "step_us/p99"));
    return RECURD_OK;
}

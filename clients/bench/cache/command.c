/* `recurd-bench cache` runs the chosen trials in turn, and ends at the first that fails. */
#include "clients/bench/cache/trial.h"
#include "clients/bench/harness/program.h"

#include <string.h>

static const struct {
    const char *name;
    trial_fn *run;
} trials[] = {{"restore", trial_restore},
              {"fork", trial_fork},
              {"neighbours", trial_neighbours},
              {"scale", trial_scale},
              {0}};

static recurd_status choose_trial(const char *name, void *field, struct error *error)
{
    error_set(error, RECURD_INVALID, "there is no trial \"%.64s\"", name);
    for (size_t i = 0; trials[i].name; i++) {
        if (strcmp(name, trials[i].name) == 0) {
            *(unsigned *)field |= 1U << i;
            return RECURD_OK;
        }
        error_offer(error, i, trials[i].name);
    }
    return RECURD_INVALID;
}

#define FIELD(member) FLAG_FIELD(struct cache_settings, member)

static const struct flag flags[] = {
    {"only", "TRIAL", FLAG_CUSTOM, FIELD(trials), .read = choose_trial, .heading = "Trials",
     .help = "may be given again; without it, all run:\n"
             "restore     from host memory and from disk, and saves\n"
             "fork        from a checkpoint, against a ping\n"
             "neighbours  a resident stream while others spill and save\n"
             "scale       open, look-up, start-up and memory"},
    {"device", "DEVICE", FLAG_TEXT, FIELD(device), "auto", .help = "auto, cpu or cuda:N"},
    {"dir", "FOLDER", FLAG_PATH, FIELD(folder), ".",
     .help = "on the disk to be timed; a folder is made in it, and removed"},
    {"repeats", "N", FLAG_COUNT, FIELD(repeats), "15", 1, TIMING_MAX_SAMPLES - 1,
     "of each restore and save"},
    {"seconds", "N", FLAG_COUNT, FIELD(seconds), "8", 1, 3600,
     "of the stream alone, and as many among neighbours"},
    {"stored", "FEW,MANY", FLAG_CUSTOM, FIELD(stored), "10000,100000", .read = options_read_counts,
     .help = "sequences, for scale"},
    {"layers", "N", FLAG_COUNT, FIELD(options.model.layers), "24", 1, MODEL_MAX_LAYERS,
     "with the default sizes, each has 2 MiB of state"},
    {0},
};

static recurd_status prepare(void *context, struct error *error)
{
    struct cache_settings *settings = context;
    const struct counts *stored = &settings->stored;
    if (stored->count != 2 || stored->values[0] >= stored->values[1])
        return error_set(error, RECURD_INVALID, "--stored needs two numbers, the smaller first");
    return options_complete_model(&settings->options, 0, error);
}

/* Starts a daemon only to ask for its device. */
static void begin_report(struct trial *trial)
{
    json_t *root = trial->report->root;
    trial_open(trial, &trial->settings->options.model);
    if (trial_is_going(trial)) {
        session_describe(&trial->session, trial->report);
        report_add(root, "{sI s[]}", "state_bytes", (json_int_t)trial_state_bytes(trial),
                   "findings");
        report_print(trial->report, root, "{state_bytes:bytes} for each sequence\n");
    }
    trial_close(trial);
}

static recurd_status run(void *context, struct error *error)
{
    const struct cache_settings *settings = context;
    const struct report report = report_create(settings->options.json);
    struct trial trial = {settings, &report};
    program_catch_signals();
    begin_report(&trial);
    for (size_t i = 0; trials[i].name && trial_is_going(&trial); i++) {
        if (!settings->trials || settings->trials & 1U << i)
            trials[i].run(&trial);
        trial_close(&trial);
        if (trial.failure.status)
            error_wrap(&trial.failure, "%s", trials[i].name);
    }
    *error = trial.failure;
    if (!error->status)
        report_print_json(&report, true);
    json_decref(report.root);
    return error->status;
}

const struct subcommand subcommand_cache = {
    "cache",
    "time restores, saves, forks and look-ups",
    "Times the cache on daemons of its own, each figure beside its ceiling from the same run.\n"
    "The exit status is 1 if a call fails. A goal that is missed is marked, and no failure.\n",
    flags,
    sizeof(struct cache_settings),
    prepare,
    run,
};

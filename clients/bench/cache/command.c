/* `recurd-bench cache`: its flags, and its trials in turn. */
#include "clients/bench/cache/trials.h"
#include "clients/bench/commands.h"
#include "clients/bench/harness/flag.h"
#include "protocol/base/size.h"

#include <stdlib.h>
#include <string.h>

enum {
    SLOTS = 4,
    MAX_STORED = 900000
};

static const char help[] =
    "usage: recurd-bench cache [OPTION]...\n"
    "Times the cache on daemons of its own, each figure beside its ceiling from the same run.\n"
    "\n"
    "  --only TRIAL         may be given again; without it, all run:\n"
    "                         restore     from host memory and from disk, and saves\n"
    "                         fork        from a checkpoint, against a ping\n"
    "                         neighbours  a resident stream while others spill and save\n"
    "                         scale       open, look-up, start-up and memory\n"
    "  --device DEVICE      auto (the default), cpu or cuda:N\n"
    "  --dir FOLDER         on the disk to be timed; a folder is made in it, and removed (.)\n"
    "  --repeats N          of each restore and save (15)\n"
    "  --seconds N          of the stream alone, and as many among neighbours (8)\n"
    "  --stored FEW,MANY    sequences, for scale (10000,100000)\n"
    "  --json               one JSON object instead of a table\n"
    "\n"
    "Model; the default state has 48 MiB:\n"
    "  --layers N           (24)\n"
    "  --heads K/V          key and value heads (16/32)\n"
    "  --key-dim N          K (128)\n"
    "  --value-dim N        V (128)\n"
    "\n"
    "The exit status is 1 if a call fails. A goal that is missed is marked, and no failure.\n";

static const struct option options[] = {{"only", required_argument, NULL, 'o'},
                                        {"device", required_argument, NULL, 'd'},
                                        {"dir", required_argument, NULL, 'D'},
                                        {"repeats", required_argument, NULL, 'r'},
                                        {"seconds", required_argument, NULL, 's'},
                                        {"stored", required_argument, NULL, 'S'},
                                        {"json", no_argument, NULL, 'j'},
                                        {"layers", required_argument, NULL, 'L'},
                                        {"heads", required_argument, NULL, 'H'},
                                        {"key-dim", required_argument, NULL, 'K'},
                                        {"value-dim", required_argument, NULL, 'V'},
                                        {"help", no_argument, NULL, 'h'},
                                        {0}};

static const struct {
    const char *name;
    trial_fn *run;
} trials[] = {{"restore", trial_restore},
              {"fork", trial_fork},
              {"neighbours", trial_neighbours},
              {"scale", trial_scale}};

enum {
    TRIAL_COUNT = sizeof trials / sizeof *trials
};

struct settings {
    struct trial_plan plan;
    unsigned chosen; /* 1 << index for each trial; 0 means all */
    bool json;
    bool help;
};

static recurd_status choose(const char *name, unsigned *chosen, struct error *error)
{
    for (size_t i = 0; i < TRIAL_COUNT; i++) {
        if (strcmp(name, trials[i].name) == 0) {
            *chosen |= 1U << i;
            return RECURD_OK;
        }
    }
    error_set(error, RECURD_INVALID, "there is no trial \"%.64s\"", name);
    for (size_t i = 0; i < TRIAL_COUNT; i++)
        error_offer(error, i, trials[i].name);
    return RECURD_INVALID;
}

static recurd_status apply(int option, const char *value, void *context, struct error *error)
{
    struct settings *settings = context;
    struct trial_plan *plan = &settings->plan;
    recurd_dtype unused;
    switch (option) {
    case 'o':
        return choose(value, &settings->chosen, error);
    case 'r':
        return flag_integer(value, 1, SAMPLES_MOST - 1, &plan->repeats, error);
    case 's':
        return flag_integer(value, 1, 3600, &plan->seconds, error);
    case 'S':
        return flag_take_integer(&value, ",", 1, MAX_STORED - 1, &plan->counts[0], error)
                   ? error->status
                   : flag_integer(value, plan->counts[0] + 1, MAX_STORED, &plan->counts[1], error);
    case 'L':
        return flag_integer(value, 1, VISIT_MAX_LAYERS, &plan->fixture.layers, error);
    case 'd':
        plan->fixture.device = value;
        return RECURD_OK;
    case 'D':
        plan->fixture.parent = value;
        return RECURD_OK;
    case 'j':
        settings->json = true;
        return RECURD_OK;
    case 'h':
        settings->help = true;
        return RECURD_OK;
    default:
        return flag_model(option, value, &plan->fixture.shape, &unused, error);
    }
}

/* Returns NULL, with the error set, if no daemon can be had. */
static json_t *begin_report(const struct settings *settings, struct error *error)
{
    struct fixture fixture = settings->plan.fixture;
    recurd_daemon_info daemon = {.size = sizeof daemon};
    json_t *report = NULL;
    if (!fixture_open(&fixture, error) &&
        !visit_check(recurd_info(fixture.client, &daemon), error)) {
        report = visit_begin_report(&daemon, &fixture.shape, RECURD_F32, fixture.layers,
                                    !settings->json);
        json_object_set_new(report, "state_bytes",
                            json_integer((json_int_t)fixture_state_bytes(&fixture)));
        if (!settings->json)
            printf("%d layers, %s for each sequence\n", fixture.layers,
                   size_text(fixture_state_bytes(&fixture)).text);
    }
    fixture_close(&fixture);
    return report;
}

static recurd_status run(const struct settings *settings, struct error *error)
{
    char unused[VISIT_NAME_BYTES];
    visit_begin(unused);
    json_t *report = begin_report(settings, error);
    if (!report)
        return error->status;
    struct findings findings = {json_array(), !settings->json};
    json_object_set_new(report, "findings", findings.list);
    recurd_status status = RECURD_OK;
    for (size_t i = 0; status == RECURD_OK && i < TRIAL_COUNT; i++) {
        if (settings->chosen && !(settings->chosen & 1U << i))
            continue;
        struct fixture fixture = settings->plan.fixture;
        if (trials[i].run(&settings->plan, &fixture, &findings, error))
            status = error_wrap(error, "%s", trials[i].name);
        fixture_close(&fixture);
    }
    if (status == RECURD_OK && settings->json) {
        json_dumpf(report, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(6));
        putchar('\n');
    }
    json_decref(report);
    return status;
}

int bench_cache(int argc, char **argv)
{
    struct settings settings = {
        .plan = {.fixture = {"auto", ".", {OP_GATED_DELTA_RULE, 16, 32, 128, 128}, 24, SLOTS},
                 .repeats = 15,
                 .seconds = 8,
                 .counts = {10000, 100000}}};
    struct error error;
    if (flag_parse(argc, argv, options, apply, &settings, &error) ||
        op_check_shape(&settings.plan.fixture.shape, &error))
        return bench_complain("cache", &error, BENCH_EXIT_USAGE);
    if (settings.help)
        fputs(help, stdout);
    else if (run(&settings, &error))
        return bench_complain("cache", &error, EXIT_FAILURE);
    return EXIT_SUCCESS;
}

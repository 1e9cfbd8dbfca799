/* `recurd-bench paths`: its flags, and the daemon that it uses. */
#include "clients/bench/commands.h"
#include "clients/bench/harness/flag.h"
#include "clients/bench/harness/own_daemon.h"
#include "clients/bench/paths/survey.h"
#include "protocol/base/limits.h"

#include <getopt.h>
#include <stdlib.h>

enum {
    MAX_TOKENS = 1 << 20
};

static const char help[] =
    "usage: recurd-bench paths [OPTION]...\n"
    "Times a model's decode step by each path, and its prefill in shared buffers, beside the\n"
    "same kernels on private memory.\n"
    "\n"
    "  --device DEVICE      for a daemon of its own: auto (the default), cpu or cuda:N\n"
    "  --url URL            instead, a running daemon on this host\n"
    "  --batches N,N,...    (1,8,64,256; on the CPU 1,8)\n"
    "  --prefill-tokens N   0 for no prefill (8192; on the CPU 128)\n"
    "  --replays N          of the first batch's attached graph, before the daemon's\n"
    "                       positions are checked (1000)\n"
    "  --json               one JSON object instead of tables\n"
    "\n"
    "Model:\n"
    "  --layers N           (24)\n" FLAG_MODEL_HELP "\n"
    "The exit status is 1 if a call fails, or an output or a position is wrong.\n";

static const struct option options[] = {
    {"device", required_argument, NULL, 'd'},  {"url", required_argument, NULL, 'u'},
    {"batches", required_argument, NULL, 'b'}, {"prefill-tokens", required_argument, NULL, 'T'},
    {"replays", required_argument, NULL, 'r'}, {"json", no_argument, NULL, 'j'},
    {"layers", required_argument, NULL, 'L'},  FLAG_MODEL_OPTIONS,
    {"help", no_argument, NULL, 'h'},          {0}};

struct settings {
    const char *device;
    const char *url;
    struct survey survey;
    struct stage stage;
    bool help;
};

static recurd_status read_batches(const char *text, struct survey *survey, struct error *error)
{
    survey->batch_count = 0;
    do {
        if (survey->batch_count == SURVEY_MAX_BATCHES)
            return error_set(error, RECURD_INVALID, "there may be %d at most", SURVEY_MAX_BATCHES);
        if (flag_take_integer(&text, ",", 1, LIMIT_ROWS, &survey->batches[survey->batch_count++],
                              error))
            return error->status;
    } while (*text);
    return RECURD_OK;
}

static recurd_status apply(int option, const char *value, void *context, struct error *error)
{
    struct settings *settings = context;
    switch (option) {
    case 'b':
        return read_batches(value, &settings->survey, error);
    case 'T':
        return flag_integer(value, 0, MAX_TOKENS, &settings->survey.prefill_tokens, error);
    case 'r':
        return flag_integer(value, 0, INT32_MAX, &settings->survey.replays, error);
    case 'L':
        return flag_integer(value, 1, VISIT_MAX_LAYERS, &settings->stage.layers, error);
    case 'd':
        settings->device = value;
        return RECURD_OK;
    case 'u':
        settings->url = value;
        return RECURD_OK;
    case 'j':
        settings->survey.json = true;
        return RECURD_OK;
    case 'h':
        settings->help = true;
        return RECURD_OK;
    default:
        return flag_model(option, value, &settings->stage.shape, &settings->stage.dtype, error);
    }
}

static recurd_status parse(int argc, char **argv, struct settings *settings, struct error *error)
{
    if (flag_parse(argc, argv, options, apply, settings, error))
        return error->status;
    if (settings->url && settings->device)
        return error_set(error, RECURD_INVALID,
                         "the daemon at --url has chosen its --device already");
    return op_check_shape(&settings->stage.shape, error);
}

static recurd_status run(struct settings *settings, struct error *error)
{
    struct own_daemon daemon = {0};
    const bool failed =
        (!settings->url &&
         own_daemon_start(&daemon, settings->device ? settings->device : "auto", NULL, error)) ||
        stage_open(&settings->stage, settings->url ? settings->url : daemon.url, error) ||
        survey_run(settings->survey, &settings->stage, error);
    /* After a time-out, closing might wait for ever. */
    if (!failed || error->status != RECURD_TIMEOUT)
        stage_close(&settings->stage);
    own_daemon_stop(&daemon);
    return failed ? error->status : RECURD_OK;
}

int bench_paths(int argc, char **argv)
{
    struct settings settings = {
        .survey = {.prefill_tokens = -1, .replays = 1000},
        .stage = {.shape = {OP_GATED_DELTA_RULE, 16, 32, 128, 128},
                  .dtype = RECURD_BF16,
                  .layers = 24},
    };
    struct error error;
    if (parse(argc, argv, &settings, &error))
        return bench_complain("paths", &error, BENCH_EXIT_USAGE);
    if (settings.help)
        fputs(help, stdout);
    else if (run(&settings, &error))
        return bench_complain("paths", &error, EXIT_FAILURE);
    return EXIT_SUCCESS;
}

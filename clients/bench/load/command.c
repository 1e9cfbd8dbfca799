/* `recurd-bench load`: its flags, the model that a run defines for itself, and the report. */
#include "clients/bench/commands.h"
#include "clients/bench/flag.h"
#include "clients/bench/load/echo.h"
#include "clients/bench/load/load.h"

#include <getopt.h>
#include <stdlib.h>
#include <string.h>

enum {
    MAX_STREAMS = 1024,
    MAX_TOKENS = 1 << 24,
    MAX_SECONDS = 1000000
};

static const char help[] =
    "usage: recurd-bench load [OPTION]...\n"
    "Drives a running daemon with concurrent decode and prefill streams.\n"
    "\n"
    "  --url URL            the daemon (RECURD_URL, or the daemon's default)\n"
    "  --seconds S          how long to measure (3)\n"
    "  --requests N         instead, this many requests from each stream\n"
    "  --verify             first check outputs and states against float64\n"
    "  --overhead           instead of streams, time one decode request beside a bare nng\n"
    "                       echo and the kernel alone, and then the idle daemon\n"
    "  --json               one JSON object instead of tables\n"
    "\n"
    "Streams (a request advances one layer):\n"
    "  --decode-streams N   callers that send one token for each sequence (4)\n"
    "  --batch N            sequences of each such caller (1)\n"
    "  --prompt-tokens N    what each of those takes in before it decodes (64)\n"
    "  --prefill-streams N  callers that send long chunks of one sequence (1)\n"
    "  --prefill-tokens N   the length of those chunks (256)\n"
    "\n"
    "Model:\n"
    "  --layers N           (2)\n" FLAG_MODEL_HELP "  --seed N             (0)\n"
    "\n"
    "The exit status is 1 if a request fails or an error is out of bounds.\n";

static const struct option options[] = {{"url", required_argument, NULL, 'u'},
                                        {"seconds", required_argument, NULL, 's'},
                                        {"requests", required_argument, NULL, 'n'},
                                        {"verify", no_argument, NULL, 'v'},
                                        {"overhead", no_argument, NULL, 'o'},
                                        {"json", no_argument, NULL, 'j'},
                                        {"decode-streams", required_argument, NULL, 'd'},
                                        {"batch", required_argument, NULL, 'b'},
                                        {"prompt-tokens", required_argument, NULL, 'm'},
                                        {"prefill-streams", required_argument, NULL, 'p'},
                                        {"prefill-tokens", required_argument, NULL, 'T'},
                                        {"layers", required_argument, NULL, 'L'},
                                        FLAG_MODEL_OPTIONS,
                                        {"seed", required_argument, NULL, 'r'},
                                        {"help", no_argument, NULL, 'h'},
                                        {0}};

static recurd_status parse_seconds(const char *text, double *seconds, struct error *error)
{
    char *end;
    *seconds = strtod(text, &end);
    if ((*end && strcmp(end, "s") != 0) || !(*seconds > 0 && *seconds <= MAX_SECONDS))
        return error_set(error, RECURD_INVALID, "\"%.40s\" is not a time such as 0.5 or 10", text);
    return RECURD_OK;
}

static recurd_status apply(int option, const char *value, void *context, struct error *error)
{
    struct load *load = context;
    switch (option) {
    case 's':
        return parse_seconds(value, &load->seconds, error);
    case 'n':
        return flag_integer(value, 1, INT32_MAX, &load->requests, error);
    case 'd':
        return flag_integer(value, 0, MAX_STREAMS, &load->decode_streams, error);
    case 'b':
        return flag_integer(value, 1, UINT16_MAX, &load->batch, error);
    case 'm':
        return flag_integer(value, 0, MAX_TOKENS, &load->prompt_tokens, error);
    case 'p':
        return flag_integer(value, 0, MAX_STREAMS, &load->prefill_streams, error);
    case 'T':
        return flag_integer(value, 1, MAX_TOKENS, &load->prefill_tokens, error);
    case 'L':
        return flag_integer(value, 1, VISIT_MAX_LAYERS, &load->layers, error);
    case 'r':
        return flag_integer(value, 0, INT32_MAX, &load->seed, error);
    case 'u':
        load->url = value;
        break;
    case 'v':
        load->verify = true;
        break;
    case 'o':
        load->overhead = true;
        break;
    case 'j':
        load->json = true;
        break;
    case 'h':
        load->help = true;
        break;
    default:
        return flag_model(option, value, &load->shape, &load->dtype, error);
    }
    return RECURD_OK;
}

static recurd_status parse(int argc, char **argv, struct load *load, struct error *error)
{
    if (flag_parse(argc, argv, options, apply, load, error))
        return error->status;
    if (load->overhead && load->verify)
        return error_set(error, RECURD_INVALID,
                         "--verify checks streams, and --overhead runs none");
    if (!load->overhead && load->decode_streams + load->prefill_streams == 0)
        return error_set(error, RECURD_INVALID,
                         "there must be a decode stream or a prefill stream");
    return op_check_shape(&load->shape, error);
}

static recurd_status measure(const struct load *load, recurd_client *client, struct echo *echo,
                             struct error *error)
{
    recurd_daemon_info daemon = {.size = sizeof daemon};
    recurd_model *model;
    if (visit_check(recurd_info(client, &daemon), error) ||
        visit_define(client, load->model, &load->shape, load->layers, &model, error))
        return error->status;
    recurd_model_release(model);
    json_t *report =
        visit_begin_report(&daemon, &load->shape, load->dtype, load->layers, !load->json);
    json_object_set_new(report, "batch", json_integer(load->batch));
    recurd_status status;
    if (!report)
        status = error_set(error, RECURD_NO_MEMORY, "no memory for the report");
    else
        status =
            echo ? load_overhead(load, echo, report, error) : load_traffic(load, report, error);
    if (!status && visit_stopping)
        status = error_set(error, RECURD_UNAVAILABLE, "interrupted");
    if (status != RECURD_TIMEOUT)
        recurd_undefine(client, load->model);

    if (!status && load->json) {
        json_dumpf(report, stdout, JSON_REAL_PRECISION(7));
        putchar('\n');
    } else if (!status) {
        (echo ? load_print_overhead : load_print_traffic)(report);
    }
    json_decref(report);
    return status;
}

static recurd_status run(struct load *load, struct error *error)
{
    struct echo *echo = NULL;
    if (load->overhead && echo_start(&echo, error))
        return error->status;
    visit_begin(load->model);

    recurd_client *client;
    recurd_status status = visit_check(recurd_connect(load->url, NULL, &client), error);
    if (!status) {
        status = measure(load, client, echo, error);
        recurd_close(client);
    }
    echo_stop(echo);
    return status;
}

int bench_load(int argc, char **argv)
{
    struct load load = {
        .shape = {OP_GATED_DELTA_RULE, 16, 32, 128, 128},
        .dtype = RECURD_BF16,
        .layers = 2,
        .decode_streams = 4,
        .prefill_streams = 1,
        .batch = 1,
        .prompt_tokens = 64,
        .prefill_tokens = 256,
        .seconds = 3,
    };
    struct error error;
    if (parse(argc, argv, &load, &error))
        return bench_complain("load", &error, BENCH_EXIT_USAGE);
    if (load.help)
        fputs(help, stdout);
    else if (run(&load, &error))
        return bench_complain("load", &error, EXIT_FAILURE);
    return EXIT_SUCCESS;
}

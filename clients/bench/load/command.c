/* `recurd-bench load`: its flags, the model that a run defines for itself, and the report. */
#include "clients/bench/commands.h"
#include "clients/bench/flag.h"
#include "clients/bench/load/echo.h"
#include "clients/bench/load/latency.h"
#include "clients/bench/load/load.h"
#include "protocol/dtype.h"
#include "protocol/text.h"

#include <getopt.h>
#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    MAX_STREAMS = 1024,
    MAX_LAYERS = 256,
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
    "  --layers N           (2)\n"
    "  --heads K/V          key and value heads (16/32)\n"
    "  --key-dim N          K (128)\n"
    "  --value-dim N        V (128)\n"
    "  --dtype TYPE         bf16 (the default), fp16 or fp32; gates and states are fp32\n"
    "  --seed N             (0)\n"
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
                                        {"heads", required_argument, NULL, 'H'},
                                        {"key-dim", required_argument, NULL, 'K'},
                                        {"value-dim", required_argument, NULL, 'V'},
                                        {"dtype", required_argument, NULL, 't'},
                                        {"seed", required_argument, NULL, 'r'},
                                        {"help", no_argument, NULL, 'h'},
                                        {0}};

atomic_bool load_stopping;

static recurd_status parse_seconds(const char *text, double *seconds, struct error *error)
{
    char *end;
    *seconds = strtod(text, &end);
    if ((*end && strcmp(end, "s") != 0) || !(*seconds > 0 && *seconds <= MAX_SECONDS))
        return error_set(error, RECURD_INVALID, "\"%.40s\" is not a time such as 0.5 or 10", text);
    return RECURD_OK;
}

static recurd_status apply(int option, const char *value, struct load *load, struct error *error)
{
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
        return flag_integer(value, 1, MAX_LAYERS, &load->layers, error);
    case 'H':
        return flag_heads(value, &load->shape, error);
    case 'K':
        return flag_integer(value, 1, OP_MAX_HEAD_DIM, &load->shape.key_dim, error);
    case 'V':
        return flag_integer(value, 1, OP_MAX_HEAD_DIM, &load->shape.value_dim, error);
    case 'r':
        return flag_integer(value, 0, INT32_MAX, &load->seed, error);
    case 't':
        if (!dtype_parse(value, &load->dtype))
            return error_set(error, RECURD_INVALID, "\"%.40s\" is not bf16, fp16 or fp32", value);
        break;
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
    default:
        load->help = true;
    }
    return RECURD_OK;
}

static recurd_status parse(int argc, char **argv, struct load *load, struct error *error)
{
    int index = 0;
    for (int option; (option = getopt_long(argc, argv, ":h", options, &index)) != -1;) {
        if (option == '?' || option == ':')
            return flag_refuse(argv[optind - 1], option == ':', error);
        if (apply(option, optarg, load, error))
            return error_wrap(error, "--%s", options[index].name);
    }
    if (optind < argc)
        return flag_refuse(argv[optind], false, error);
    if (load->overhead && load->verify)
        return error_set(error, RECURD_INVALID,
                         "--verify checks streams, and --overhead runs none");
    if (!load->overhead && load->decode_streams + load->prefill_streams == 0)
        return error_set(error, RECURD_INVALID,
                         "there must be a decode stream or a prefill stream");
    return op_check_shape(&load->shape, error);
}

static void stop(int signal)
{
    (void)signal;
    load_stopping = true;
}

static recurd_status define_model(recurd_client *client, const struct load *load,
                                  struct error *error)
{
    recurd_layer layers[MAX_LAYERS];
    for (int32_t i = 0; i < load->layers; i++)
        layers[i] =
            RECURD_INIT(recurd_layer, .op = op_describe(load->shape.kind)->name,
                        .key_dim = load->shape.key_dim, .key_heads = load->shape.key_heads,
                        .value_dim = load->shape.value_dim, .value_heads = load->shape.value_heads);
    const recurd_model_definition definition =
        RECURD_INIT(recurd_model_definition, .name = load->model, .layers = layers,
                    .layer_count = (size_t)load->layers);
    recurd_model *model;
    if (load_check(recurd_define(client, &definition, &model), error))
        return error->status;
    recurd_model_release(model);
    return RECURD_OK;
}

static json_t *begin_report(const struct load *load, recurd_daemon_info *daemon)
{
    text_make_printable(daemon->device);
    text_make_printable(daemon->device_name);
    const struct op_shape *shape = &load->shape;
    if (!load->json) {
        printf("%s (%s), %s, %d/%d heads of %d x %d\n", daemon->device, daemon->device_name,
               dtype_name(load->dtype), shape->key_heads, shape->value_heads, shape->key_dim,
               shape->value_dim);
        fflush(stdout);
    }
    return json_pack("{ss ss ss si si si si si si}", "device", daemon->device, "device_name",
                     daemon->device_name, "dtype", dtype_name(load->dtype), "key_heads",
                     shape->key_heads, "value_heads", shape->value_heads, "key_dim", shape->key_dim,
                     "value_dim", shape->value_dim, "layers", load->layers, "batch", load->batch);
}

static recurd_status measure(const struct load *load, recurd_client *client, struct echo *echo,
                             struct error *error)
{
    recurd_daemon_info daemon = {.size = sizeof daemon};
    if (load_check(recurd_info(client, &daemon), error) || define_model(client, load, error))
        return error->status;
    json_t *report = begin_report(load, &daemon);
    recurd_status status;
    if (!report)
        status = error_set(error, RECURD_NO_MEMORY, "no memory for the report");
    else
        status =
            echo ? load_overhead(load, echo, report, error) : load_traffic(load, report, error);
    if (!status && load_stopping)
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
    const struct sigaction once = {.sa_handler = stop,
                                   .sa_flags = (int)(SA_RESETHAND | SA_RESTART)};
    sigaction(SIGINT, &once, NULL);
    sigaction(SIGTERM, &once, NULL);
    snprintf(load->model, sizeof load->model, "recurd-bench-%d-%" PRIx64, (int)getpid(),
             (uint64_t)latency_now_ns());

    recurd_client *client;
    recurd_status status = load_check(recurd_connect(load->url, NULL, &client), error);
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
    int exit_status = EXIT_SUCCESS;
    if (parse(argc, argv, &load, &error))
        exit_status = BENCH_EXIT_USAGE;
    else if (load.help)
        fputs(help, stdout);
    else if (run(&load, &error))
        exit_status = EXIT_FAILURE;
    if (exit_status != EXIT_SUCCESS) {
        text_make_printable(error.message);
        fprintf(stderr, "recurd-bench load: %s\n", error.message);
    }
    return exit_status;
}

/* The flags of `recurd-bench load`. */
#include "clients/bench/harness/flag.h"
#include "clients/bench/load/load.h"
#include "protocol/models/preset.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum {
    MAX_CALLERS = 16384,
    MAX_SECONDS = 1000000,
    UNSET = -1,
    FIRST_FIELD = 256 /* getopt's value for the first row of `fields` */
};

const char *const load_workloads[] = {"mixed", "decode", "prefill", "chat", "trace", NULL};
const char *const load_paths[] = {"inline", "shared", "shared-device", "attached", NULL};
static const char *const durabilities[] = {"disk", "store", NULL};

const char load_help[] =
    "usage: recurd-bench load [OPTION]...\n"
    "Drives a running daemon, and reports its latency and throughput. A turn is a stream's step\n"
    "or chunk, or a conversation's prompt and reply. Times are like 500us, 20ms, 3 or 5m.\n"
    "\n"
    "  --url URL            the daemon (RECURD_URL, or the daemon's default)\n"
    "  --workload NAME      mixed (the default), decode, prefill or chat; see also --trace\n"
    "  --path NAME          inline (the default), shared, shared-device or attached\n"
    "  --rate N             open loop: N turns a second, at random; \"max\" is a closed loop\n"
    "  --seconds TIME       how long to measure (3, or the whole trace)\n"
    "  --requests N         instead, this many turns for each caller\n"
    "  --deadline TIME      drop a turn that waits longer, and let the daemon refuse likewise\n"
    "  --sweep              find the highest rate that meets the targets\n"
    "  --target TIME        for the p99 of a step\n"
    "  --first-target TIME  for the p99 of the time to first output\n"
    "  --compare-alone      first run the decode streams without the prefill streams\n"
    "  --verify             check a head of each caller's sequence against float64\n"
    "  --overhead           instead, time one request beside a bare echo and the kernel alone\n"
    "  --json               one JSON object instead of tables\n"
    "  --html FILE          also write a page with plots\n"
    "\n"
    "Streams (mixed, decode, prefill):\n"
    "  --decode-streams N   callers that send one token for each sequence (4)\n"
    "  --batch N            sequences of each such caller (1)\n"
    "  --prompt-tokens N    what each takes in first, and each turn of a chat (64)\n"
    "  --prefill-streams N  callers that send long chunks of one sequence (1)\n"
    "  --prefill-tokens N   the length of those, and the most of any prompt at once (256)\n"
    "\n"
    "Conversations (chat, trace):\n"
    "  --callers N          connections that serve the turns (8)\n"
    "  --conversations N    alive at once, in a closed loop (64)\n"
    "  --turns N            of each (4)\n"
    "  --prefix-tokens N    that all begin with (256)\n"
    "  --reply-tokens N     steps in each turn (32)\n"
    "  --idle TIME          the mean gap between a conversation's turns (1)\n"
    "  --save LEVEL         save after each turn, to disk or store\n"
    "  --trace FILE         replay JSON Lines or CSV: time, conversation, input_tokens,\n"
    "                       output_tokens\n"
    "  --time-unit UNIT     of a trace's times, if it does not say: s, ms, us, ns or days\n"
    "  --speed X            replay that much faster (1)\n"
    "  --dry-run            print the trace as it was understood, and stop\n"
    "\n"
    "Model:\n"
    "  --model NAME         a preset such as qwen3.5-9b, or a config.json; the rest override it\n"
    "  --layers N           (2)\n" FLAG_MODEL_HELP "  --seed N             (0)\n"
    "\n"
    "The exit status is 1 if a request fails, an output is wrong, or no rate meets the targets.\n";

enum kind {
    SWITCH,
    COUNT,
    TIME,
    NUMBER,
    TEXT
};

#define AT(field) offsetof(struct load, field)

/* The flags that only set a field. */
static const struct field {
    const char *name;
    enum kind kind;
    size_t offset;
    int32_t least;
    int32_t most;
} fields[] = {
    {"url", TEXT, AT(url)},
    {"seconds", TIME, AT(seconds), 1},
    {"requests", COUNT, AT(requests), 1, INT32_MAX},
    {"deadline", TIME, AT(deadline_s), 1},
    {"sweep", SWITCH, AT(sweep)},
    {"target", TIME, AT(step_target_s), 1},
    {"first-target", TIME, AT(first_target_s), 1},
    {"compare-alone", SWITCH, AT(compare_alone)},
    {"verify", SWITCH, AT(verify)},
    {"overhead", SWITCH, AT(overhead)},
    {"json", SWITCH, AT(json)},
    {"html", TEXT, AT(html_path)},
    {"decode-streams", COUNT, AT(decode_streams), 0, MAX_CALLERS},
    {"batch", COUNT, AT(batch), 1, UINT16_MAX},
    {"prompt-tokens", COUNT, AT(prompt_tokens), 0, TRACE_MAX_TOKENS},
    {"prefill-streams", COUNT, AT(prefill_streams), 0, MAX_CALLERS},
    {"prefill-tokens", COUNT, AT(prefill_tokens), 1, TRACE_MAX_TOKENS},
    {"callers", COUNT, AT(callers), 1, MAX_CALLERS},
    {"conversations", COUNT, AT(conversations), 1, INT32_MAX},
    {"turns", COUNT, AT(turns), 1, INT32_MAX},
    {"prefix-tokens", COUNT, AT(prefix_tokens), 0, TRACE_MAX_TOKENS},
    {"reply-tokens", COUNT, AT(reply_tokens), 0, TRACE_MAX_TOKENS},
    {"idle", TIME, AT(idle_s), 0},
    {"trace", TEXT, AT(trace_path)},
    {"speed", NUMBER, AT(speed)},
    {"dry-run", SWITCH, AT(dry_run)},
    {"model", TEXT, AT(preset)},
    {"layers", COUNT, AT(layers), 1, VISIT_MAX_LAYERS},
    {"seed", COUNT, AT(seed), 0, INT32_MAX},
};

static const struct option other_options[] = {{"workload", required_argument, NULL, 'w'},
                                              {"path", required_argument, NULL, 'p'},
                                              {"rate", required_argument, NULL, 'r'},
                                              {"save", required_argument, NULL, 's'},
                                              {"time-unit", required_argument, NULL, 'u'},
                                              {"help", no_argument, NULL, 'h'},
                                              FLAG_MODEL_OPTIONS,
                                              {0}};

enum {
    FIELD_COUNT = sizeof fields / sizeof *fields
};

static recurd_status parse_time(const char *text, bool may_be_zero, double *seconds,
                                struct error *error)
{
    char *unit;
    const double number = strtod(text, &unit);
    const double unit_s = *unit ? trace_unit_s(unit + strspn(unit, " ")) : 1;
    *seconds = number * unit_s;
    if (unit == text || unit_s == 0 || !(*seconds >= 0 && *seconds <= MAX_SECONDS) ||
        (*seconds == 0 && !may_be_zero))
        return error_set(error, RECURD_INVALID, "\"%.40s\" is not a time such as 20ms or 3", text);
    return RECURD_OK;
}

static recurd_status parse_number(const char *text, double *number, struct error *error)
{
    char *end;
    *number = strtod(text, &end);
    if ((*end && strcmp(end, "/s") != 0 && strcmp(end, "x") != 0) ||
        !(*number >= 1e-6 && *number <= 1e9))
        return error_set(error, RECURD_INVALID, "\"%.40s\" is not a number above 0", text);
    return RECURD_OK;
}

static recurd_status choose(const char *text, const char *const *names, int *choice,
                            struct error *error)
{
    for (*choice = 0; names[*choice]; ++*choice)
        if (strcasecmp(text, names[*choice]) == 0)
            return RECURD_OK;
    error_set(error, RECURD_INVALID, "there is no \"%.40s\"", text);
    for (size_t i = 0; names[i]; i++)
        error_offer(error, i, names[i]);
    return RECURD_INVALID;
}

static recurd_status set_field(const struct field *field, const char *value, void *to,
                               struct error *error)
{
    switch (field->kind) {
    case COUNT:
        return flag_integer(value, field->least, field->most, to, error);
    case TIME:
        return parse_time(value, field->least == 0, to, error);
    case NUMBER:
        return parse_number(value, to, error);
    case SWITCH:
        *(bool *)to = true;
        break;
    case TEXT:
        *(const char **)to = value;
    }
    return RECURD_OK;
}

static recurd_status apply(int option, const char *value, void *context, struct error *error)
{
    struct load *load = context;
    if (option >= FIRST_FIELD) {
        const struct field *field = &fields[option - FIRST_FIELD];
        return set_field(field, value, (char *)load + field->offset, error);
    }
    int choice = 0;
    recurd_status status = RECURD_OK;
    switch (option) {
    case 'w':
        status = choose(value, load_workloads, &choice, error);
        load->workload = (enum load_workload)choice;
        return status;
    case 'p':
        status = choose(value, load_paths, &choice, error);
        load->path = (enum load_path)choice;
        return status;
    case 's':
        status = choose(value, durabilities, &choice, error);
        load->durability = durabilities[choice];
        return status;
    case 'r':
        load->rate = 0;
        return strcasecmp(value, "max") == 0 ? RECURD_OK : parse_number(value, &load->rate, error);
    case 'u':
        load->time_unit_s = trace_unit_s(value);
        return load->time_unit_s > 0 ? RECURD_OK
                                     : error_set(error, RECURD_INVALID,
                                                 "\"%.40s\" is not s, ms, us, ns or days", value);
    case 'h':
        load->help = true;
        return RECURD_OK;
    default:
        return flag_model(option, value, &load->shape, &load->dtype, error);
    }
}

static recurd_status settle_model(struct load *load, struct error *error)
{
    struct preset preset = {{OP_GATED_DELTA_RULE, 16, 32, 128, 128}, 2};
    if (load->preset && preset_find(load->preset, &preset, error))
        return error_wrap(error, "--model");
    const struct op_shape given = load->shape;
    struct op_shape *shape = &load->shape;
    *shape = preset.shape;
    shape->key_heads = given.key_heads ? given.key_heads : shape->key_heads;
    shape->value_heads = given.value_heads ? given.value_heads : shape->value_heads;
    shape->key_dim = given.key_dim ? given.key_dim : shape->key_dim;
    shape->value_dim = given.value_dim ? given.value_dim : shape->value_dim;
    shape->conv_channels = shape->conv_width ? op_channels(shape) : 0;
    load->layers = load->layers ? load->layers : preset.layers;
    if (load->layers > VISIT_MAX_LAYERS)
        return error_set(error, RECURD_INVALID, "give at most %d --layers", VISIT_MAX_LAYERS);
    return op_check_shape(shape, error);
}

static recurd_status settle_workload(struct load *load, struct error *error)
{
    if (load->trace_path) {
        load->workload = LOAD_TRACE;
        load->prefix_tokens = 0;
        if (trace_read(load->trace_path, load->time_unit_s, &load->trace, error))
            return error_wrap(error, "%.200s", load->trace_path);
        if (load->rate == UNSET)
            load->rate = trace_rate(&load->trace) * load->speed;
    }
    const bool streams = !load_converses(load);
    if (load->decode_streams == UNSET)
        load->decode_streams = streams && load->workload != LOAD_PREFILL ? 4 : 0;
    if (load->prefill_streams == UNSET)
        load->prefill_streams = streams && load->workload != LOAD_DECODE ? 1 : 0;
    load->rate = fmax(load->rate, 0);
    if (load->seconds == 0)
        load->seconds = load->trace_path && !load->sweep ? INFINITY : 3;
    return RECURD_OK;
}

static const char *find_contradiction(const struct load *load)
{
    const bool streams = load->decode_streams + load->prefill_streams > 0;
    const bool has_target = load->step_target_s > 0 || load->first_target_s > 0;
    if (!load->trace_path && (load->workload == LOAD_TRACE || load->dry_run))
        return "name the trace with --trace FILE";
    if (load->overhead)
        return load->verify || load->sweep || load->html_path || load->path != LOAD_INLINE ||
                       load_converses(load)
                   ? "--overhead times one inline request, and takes no workload or report flags"
                   : NULL;
    if (load_converses(load) == streams)
        return streams ? "a chat or a trace has --callers, and no streams"
                       : "there must be a decode stream or a prefill stream";
    if (load->workload == LOAD_CHAT && load->prompt_tokens + load->reply_tokens == 0)
        return "a turn needs --prompt-tokens or --reply-tokens";
    if (load->durability && streams)
        return "--save needs a chat or a trace";
    if (load->sweep != has_target)
        return "--sweep goes with --target or --first-target";
    if (load->sweep && (load->requests || load->compare_alone))
        return "--sweep goes with neither --requests nor --compare-alone";
    if (load->compare_alone && !(load->decode_streams && load->prefill_streams))
        return "--compare-alone needs decode streams and prefill streams";
    return NULL;
}

recurd_status load_parse(int argc, char **argv, struct load *load, struct error *error)
{
    *load = (struct load){
        .dtype = RECURD_BF16,
        .decode_streams = UNSET,
        .prefill_streams = UNSET,
        .batch = 1,
        .prompt_tokens = 64,
        .prefill_tokens = 256,
        .callers = 8,
        .conversations = 64,
        .turns = 4,
        .prefix_tokens = 256,
        .reply_tokens = 32,
        .idle_s = 1,
        .speed = 1,
        .rate = UNSET,
    };
    struct option options[FIELD_COUNT + sizeof other_options / sizeof *other_options];
    for (int i = 0; i < FIELD_COUNT; i++)
        options[i] =
            (struct option){fields[i].name, fields[i].kind != SWITCH, NULL, FIRST_FIELD + i};
    memcpy(options + FIELD_COUNT, other_options, sizeof other_options);
    if (flag_parse(argc, argv, options, apply, load, error))
        return error->status;
    if (load->help)
        return RECURD_OK;
    if (settle_model(load, error) || settle_workload(load, error))
        return error->status;
    const char *contradiction = find_contradiction(load);
    return contradiction ? error_set(error, RECURD_INVALID, "%s", contradiction) : RECURD_OK;
}

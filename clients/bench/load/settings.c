#include "clients/bench/load/settings.h"

#include "clients/bench/harness/program.h"
#include "clients/bench/load/trace_time.h"
#include "protocol/base/text_file.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum {
    MAX_CALLERS = 16384,
    MAX_SECONDS = 1000000,
    MAX_KV_BYTES = 1 << 20,
    MAX_PAGE_TOKENS = 4096,
    UNSET = -1
};

static recurd_status read_rate(const char *text, void *field, struct error *error)
{
    static const struct flag number = {
        .kind = FLAG_NUMBER, .bytes = sizeof(double), .least = 1e-6, .most = 1e9, .unit = "/s"};
    *(double *)field = 0;
    return strcasecmp(text, "max") == 0 ? RECURD_OK : flag_set(&number, text, field, error);
}

static recurd_status read_time_unit(const char *text, void *field, struct error *error)
{
    if ((*(double *)field = trace_unit_s(text)) == 0)
        return error_set(error, RECURD_INVALID, "\"%.40s\" is not s, ms, us, ns or days", text);
    return RECURD_OK;
}

#define FIELD(member) FLAG_FIELD(struct load, member)

const struct flag load_flags[] = {
    {"url", "URL", FLAG_TEXT, FIELD(url), .heading = "The run",
     .help = "the daemon (RECURD_URL, or the daemon's default)"},
    {"workload", "mixed|decode|prefill|chat|trace", FLAG_CHOICE, FIELD(workload), "mixed"},
    {"path", "inline|shared|shared-device|attached", FLAG_CHOICE, FIELD(path), "inline"},
    {"rate", "N", FLAG_CUSTOM, FIELD(rate), .read = read_rate,
     .help = "open loop: N turns a second, at random; \"max\" is a closed loop"},
    {"seconds", "TIME", FLAG_SECONDS, FIELD(seconds), NULL, 1e-9, MAX_SECONDS,
     "how long to measure (3, or the whole trace)"},
    {"requests", "N", FLAG_COUNT, FIELD(requests), NULL, 1, INT32_MAX,
     "instead, this many turns for each caller"},
    {"deadline", "TIME", FLAG_SECONDS, FIELD(deadline_s), NULL, 1e-9, MAX_SECONDS,
     "drop a turn that waits longer, and let the daemon refuse likewise"},
    {"sweep", NULL, FLAG_SWITCH, FIELD(sweep),
     .help = "find the highest rate that meets the targets"},
    {"target", "TIME", FLAG_SECONDS, FIELD(step_target_s), NULL, 1e-10, MAX_SECONDS,
     "for the p99 of a step"},
    {"first-target", "TIME", FLAG_SECONDS, FIELD(first_target_s), NULL, 1e-10, MAX_SECONDS,
     "for the p99 of the time to first output"},
    {"compare-alone", NULL, FLAG_SWITCH, FIELD(compare_alone),
     .help = "first run the decode streams without the prefill streams"},
    {"verify", NULL, FLAG_SWITCH, FIELD(verify),
     .help = "check a head of each caller's sequence against float64"},
    {"overhead", NULL, FLAG_SWITCH, FIELD(overhead),
     .help = "instead, time one request beside a bare echo and the kernel alone"},
    {"html", "FILE", FLAG_PATH, FIELD(html_path), .help = "also write a page with plots"},

    {"decode-streams", "N", FLAG_COUNT, FIELD(decode_streams), NULL, 0, MAX_CALLERS,
     "callers that send one token for each sequence (4)", "Streams (mixed, decode, prefill)"},
    {"batch", "N", FLAG_COUNT, FIELD(batch), "1", 1, UINT16_MAX, "sequences of each such caller"},
    {"prompt-tokens", "N", FLAG_COUNT, FIELD(prompt_tokens), "64", 0, TRACE_MAX_TOKENS,
     "what each takes in first, and each turn of a chat"},
    {"prefill-streams", "N", FLAG_COUNT, FIELD(prefill_streams), NULL, 0, MAX_CALLERS,
     "callers that send long chunks of one sequence (1)"},
    {"prefill-tokens", "N", FLAG_COUNT, FIELD(prefill_tokens), "256", 1, TRACE_MAX_TOKENS,
     "the length of those, and the most of any prompt at once"},

    {"callers", "N", FLAG_COUNT, FIELD(callers), "8", 1, MAX_CALLERS,
     "connections that serve the turns", "Conversations (chat, trace)"},
    {"conversations", "N", FLAG_COUNT, FIELD(conversations), "64", 1, INT32_MAX,
     "alive at once, in a closed loop"},
    {"turns", "N", FLAG_COUNT, FIELD(turns), "4", 1, INT32_MAX, "of each"},
    {"prefix-tokens", "N", FLAG_COUNT, FIELD(prefix_tokens), "256", 0, TRACE_MAX_TOKENS,
     "that all begin with"},
    {"reply-tokens", "N", FLAG_COUNT, FIELD(reply_tokens), "32", 0, TRACE_MAX_TOKENS,
     "steps in each turn"},
    {"idle", "TIME", FLAG_SECONDS, FIELD(idle_s), "1", 0, MAX_SECONDS,
     "the mean gap between a conversation's turns"},
    {"save", "none|disk|store", FLAG_CHOICE, FIELD(save), "none", .help = "save after each turn"},
    {"kv-bytes", "SIZE", FLAG_SIZE, FIELD(kv_bytes), NULL, 0, MAX_KV_BYTES,
     "attention's KV for one token, stored as pages after each turn (the model's, or 0)"},
    {"page-tokens", "N", FLAG_COUNT, FIELD(page_tokens), "256", 1, MAX_PAGE_TOKENS,
     "in one of those pages"},
    {"trace", "FILE", FLAG_PATH, FIELD(trace_path),
     .help = "replay JSON Lines or CSV: time, conversation, input_tokens, output_tokens"},
    {"time-unit", "UNIT", FLAG_CUSTOM, FIELD(time_unit_s), .read = read_time_unit,
     .help = "of a trace's times, if it does not say: s, ms, us, ns or days"},
    {"speed", "X", FLAG_NUMBER, FIELD(speed), "1", 1e-6, 1e9, "replay that much faster",
     .unit = "x"},
    {"dry-run", NULL, FLAG_SWITCH, FIELD(dry_run),
     .help = "print the trace as it was understood, and stop"},

    {"model", "NAME", FLAG_CUSTOM, FIELD(options.preset), .read = options_read_preset,
     .help = "a preset such as qwen3.5-9b, or a config.json; --layers and the sizes override it",
     .heading = "Model"},
    {"layers", "N", FLAG_COUNT, FIELD(options.model.layers), NULL, 1, MODEL_MAX_LAYERS,
     "(2, or the model's)"},
    {"dtype", "TYPE", FLAG_CUSTOM, FIELD(options.model.dtype), "bf16", .read = options_read_dtype,
     .help = "bf16, fp16 or fp32; gates and states are fp32"},
    {"seed", "N", FLAG_COUNT, FIELD(options.model.seed), "0", 0, INT32_MAX},
    {0},
};

void load_init(void *context)
{
    struct load *load = context;
    load->rate = load->decode_streams = load->prefill_streams = UNSET;
    load->kv_bytes = UNSET;
}

static recurd_status read_trace(struct load *load, struct error *error)
{
    const char *path = strcmp(load->trace_path, "-") == 0 ? "/dev/stdin" : load->trace_path;
    char *text = NULL;
    const bool failed = text_file_read(path, TRACE_MAX_BYTES, &text, error) ||
                        trace_parse(text, load->time_unit_s, &load->trace, error);
    free(text);
    load->workload = WORKLOAD_TRACE;
    load->prefix_tokens = 0;
    if (load->rate == UNSET)
        load->rate = trace_rate(&load->trace) * load->speed;
    return failed ? error_wrap(error, "%.200s", load->trace_path) : RECURD_OK;
}

static const char *find_contradiction(const struct load *load)
{
    const bool streams = load->decode_streams + load->prefill_streams > 0;
    const bool has_target = load->step_target_s > 0 || load->first_target_s > 0;
    if (!load->trace_path && (load->workload == WORKLOAD_TRACE || load->dry_run))
        return "name the trace with --trace FILE";
    if (load->overhead)
        return load->verify || load->sweep || load->html_path || load->path != PATH_INLINE ||
                       load_has_conversations(load)
                   ? "--overhead times one inline request, and takes no workload or report flags"
                   : NULL;
    if (load_has_conversations(load) == streams)
        return streams ? "a chat or a trace has --callers, and no streams"
                       : "there must be a decode stream or a prefill stream";
    if (load->workload == WORKLOAD_CHAT && load->prompt_tokens + load->reply_tokens == 0)
        return "a turn needs --prompt-tokens or --reply-tokens";
    if ((load->save || load->kv_bytes) && streams)
        return "--save and --kv-bytes need a chat or a trace";
    if (load->sweep != has_target)
        return "--sweep goes with --target or --first-target";
    if (load->sweep && (load->requests || load->compare_alone))
        return "--sweep goes with neither --requests nor --compare-alone";
    if (load->compare_alone && !(load->decode_streams && load->prefill_streams))
        return "--compare-alone needs decode streams and prefill streams";
    return NULL;
}

recurd_status load_prepare(void *context, struct error *error)
{
    struct load *load = context;
    if (options_complete_model(&load->options, 2, error) ||
        (load->trace_path && read_trace(load, error)))
        return error->status;
    const bool streams = !load_has_conversations(load);
    if (load->decode_streams == UNSET)
        load->decode_streams = streams && load->workload != WORKLOAD_PREFILL ? 4 : 0;
    if (load->prefill_streams == UNSET)
        load->prefill_streams = streams && load->workload != WORKLOAD_DECODE ? 1 : 0;
    if (load->kv_bytes == UNSET)
        load->kv_bytes = streams ? 0 : load->options.preset.kv_bytes;
    load->rate = fmax(load->rate, 0);
    if (load->seconds == 0)
        load->seconds = load->trace_path && !load->sweep ? INFINITY : 3;

    load->prefix = program_alloc(load->prefix_tokens, sizeof *load->prefix);
    for (int32_t i = 0; i < load->prefix_tokens; i++)
        load->prefix[i] = (uint16_t)synth_bits(load->options.model.seed, i);
    const char *contradiction = find_contradiction(load);
    return contradiction ? error_set(error, RECURD_INVALID, "%s", contradiction) : RECURD_OK;
}

void load_release(void *context)
{
    struct load *load = context;
    trace_free(&load->trace);
    free(load->prefix);
}

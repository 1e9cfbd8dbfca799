/*
 * Concurrent streams, each a thread with its own connection that sends a request as soon as the
 * last is answered. All of them warm up together, which is when results are verified, since the
 * reference would otherwise set the pace; then all of them are timed together.
 */
#include "clients/bench/load/caller.h"
#include "clients/bench/load/latency.h"
#include "protocol/clock.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum {
    WARMUP_DECODE_STEPS = 16,
    WARMUP_PREFILL_STEPS = 2
};

struct stream {
    struct caller caller;
    bool decodes;
    int64_t deadline_ns;
    struct hdr_histogram *latency;
    pthread_t thread;
    struct error error;
};

static int32_t request_length(const struct stream *stream)
{
    return stream->decodes ? 1 : stream->caller.load->prefill_tokens;
}

static void *finish(recurd_status status)
{
    if (status)
        visit_stopping = true;
    return NULL;
}

static recurd_status pass_layers(struct stream *stream, int32_t length)
{
    struct caller *caller = &stream->caller;
    for (int32_t layer = 0; layer < caller->load->layers && !visit_stopping; layer++)
        if (caller_advance(caller, layer, length, &stream->error) ||
            (caller->load->verify && caller_check_outputs(caller, &stream->error)))
            return stream->error.status;
    return RECURD_OK;
}

static void *warm_up(void *argument)
{
    struct stream *stream = argument;
    const struct load *load = stream->caller.load;
    const int steps = stream->decodes ? WARMUP_DECODE_STEPS : WARMUP_PREFILL_STEPS;
    recurd_status status = RECURD_OK;
    if (stream->decodes && load->prompt_tokens > 0)
        status = pass_layers(stream, load->prompt_tokens);
    for (int step = 0; step < steps && !status; step++)
        status = pass_layers(stream, request_length(stream));
    if (!status && load->verify && !visit_stopping)
        status = caller_check_states(&stream->caller, &stream->error);
    return finish(status);
}

static void *measure(void *argument)
{
    struct stream *stream = argument;
    const struct load *load = stream->caller.load;
    for (int64_t sent = 0; !visit_stopping; sent++) {
        const int64_t start_ns = clock_now_ns();
        if (load->requests ? sent == load->requests : sent > 0 && start_ns >= stream->deadline_ns)
            break;
        if (caller_advance(&stream->caller, (int32_t)(sent % load->layers), request_length(stream),
                           &stream->error))
            return finish(stream->error.status);
        hdr_record_value(stream->latency, clock_now_ns() - start_ns);
    }
    return NULL;
}

static recurd_status run_together(struct stream *streams, int32_t count, void *(*phase)(void *),
                                  struct error *error)
{
    int32_t started = 0;
    int failure = 0;
    while (started < count &&
           !(failure = pthread_create(&streams[started].thread, NULL, phase, &streams[started])))
        started++;
    if (failure)
        visit_stopping = true;
    for (int32_t i = 0; i < started; i++)
        pthread_join(streams[i].thread, NULL);
    if (failure)
        return error_set(error, RECURD_NO_MEMORY, "cannot start a thread: %s", strerror(failure));
    for (int32_t i = 0; i < count; i++) {
        if (streams[i].error.status) {
            *error = streams[i].error;
            return error_wrap(error, "%s stream %d", streams[i].decodes ? "decode" : "prefill", i);
        }
    }
    return RECURD_OK;
}

/* Adds the others' latencies to the first stream's. Tokens are counted once for each layer. */
static json_t *summarise(struct stream *streams, int32_t count, double seconds)
{
    struct hdr_histogram *all = count > 0 ? streams->latency : NULL;
    if (!all)
        return json_null();
    for (int32_t i = 1; i < count; i++)
        hdr_add(all, streams[i].latency);
    const json_int_t requests = all->total_count;
    const json_int_t tokens = requests * streams->caller.count * request_length(streams);
    return json_pack("{s:i, s:I, s:I, s:f, s:f, s:o}", "streams", count, "requests", requests,
                     "tokens", tokens, "requests_per_s", (double)requests / seconds, "tokens_per_s",
                     (double)tokens / seconds, "latency_us", latency_json(all));
}

static json_t *summarise_accuracy(const struct load *load, const struct stream *streams,
                                  int32_t count)
{
    struct accuracy outputs = {0};
    struct accuracy states = {0};
    for (int32_t i = 0; i < count; i++) {
        accuracy_merge(&outputs, &streams[i].caller.output_accuracy);
        accuracy_merge(&states, &streams[i].caller.state_accuracy);
    }
    const struct accuracy_bounds bounds = accuracy_bounds(load->dtype, false);
    return json_pack("{s:I, s:f, s:f, s:f, s:f}", "outputs", (json_int_t)outputs.count,
                     "output_error", accuracy_error(&outputs), "output_bound", bounds.output,
                     "state_error", accuracy_error(&states), "state_bound", bounds.state);
}

static recurd_status run(const struct load *load, struct stream *streams, int32_t count,
                         json_t *report, struct error *error)
{
    for (int32_t i = 0; i < count; i++) {
        struct stream *stream = &streams[i];
        stream->decodes = i < load->decode_streams;
        const int32_t longest = stream->decodes ? load->prompt_tokens + 1 : load->prefill_tokens;
        if (caller_open(&stream->caller, load, load->url, i, stream->decodes ? load->batch : 1,
                        longest, error) ||
            latency_create(&stream->latency, error))
            return error->status;
    }
    if (run_together(streams, count, warm_up, error))
        return error->status;

    const int64_t start_ns = clock_now_ns();
    for (int32_t i = 0; i < count; i++)
        streams[i].deadline_ns = start_ns + (int64_t)(load->seconds * 1e9);
    if (run_together(streams, count, measure, error))
        return error->status;
    const double seconds = (double)(clock_now_ns() - start_ns) / 1e9;

    json_object_set_new(report, "seconds", json_real(seconds));
    json_object_set_new(report, "decode", summarise(streams, load->decode_streams, seconds));
    json_object_set_new(report, "prefill",
                        summarise(streams + load->decode_streams, load->prefill_streams, seconds));
    if (load->verify)
        json_object_set_new(report, "verified", summarise_accuracy(load, streams, count));
    return RECURD_OK;
}

recurd_status load_traffic(const struct load *load, json_t *report, struct error *error)
{
    const int32_t count = load->decode_streams + load->prefill_streams;
    struct stream *streams = calloc((size_t)count, sizeof *streams);
    if (!streams)
        return error_set(error, RECURD_NO_MEMORY, "no memory for %d streams", count);
    const recurd_status status = run(load, streams, count, report, error);
    for (int32_t i = 0; i < count; i++) {
        caller_close(&streams[i].caller, streams[i].caller.client);
        if (streams[i].latency)
            hdr_close(streams[i].latency);
    }
    free(streams);
    return status;
}

void load_print_traffic(const json_t *report)
{
    const json_t *verified = json_object_get(report, "verified");
    if (verified)
        printf(
            "verified against float64: output error %.2g (bound %g), state error %.2g (bound %g)\n",
            visit_figure(verified, "output_error"), visit_figure(verified, "output_bound"),
            visit_figure(verified, "state_error"), visit_figure(verified, "state_bound"));
    printf("\n%-8s %7s %11s %11s", "", "streams", "requests/s", "tokens/s");
    latency_print_headings();
    const char *const kinds[] = {"decode", "prefill"};
    for (size_t i = 0; i < sizeof kinds / sizeof *kinds; i++) {
        const json_t *kind = json_object_get(report, kinds[i]);
        if (json_is_null(kind))
            continue;
        printf("%-8s %7.0f %11.1f %11.0f", kinds[i], visit_figure(kind, "streams"),
               visit_figure(kind, "requests_per_s"), visit_figure(kind, "tokens_per_s"));
        latency_print(json_object_get(kind, "latency_us"));
    }
}

#include "clients/bench/load/stats.h"

#include "protocol/base/text.h"

#include <math.h>

enum {
    CURVE_POINTS_PER_NINE = 8,
    CURVE_NINES = 4
};

const char *const stats_keys[STATS_WAIT_COUNT] = {"first_output_us", "step_us"};

recurd_status stats_init(struct stage_stats *stats, struct error *error)
{
    *stats = (struct stage_stats){
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .counts = json_pack("{s{} s{} s{} s{}}", "tiers", "prefixes", "errors", "causes")};
    for (int wait = 0; wait < STATS_WAIT_COUNT; wait++)
        if (latency_create(&stats->all[wait], error) || latency_create(&stats->recent[wait], error))
            return error->status;
    return RECURD_OK;
}

void stats_destroy(struct stage_stats *stats)
{
    for (int wait = 0; wait < STATS_WAIT_COUNT; wait++) {
        latency_destroy(stats->all[wait]);
        latency_destroy(stats->recent[wait]);
    }
    json_decref(stats->counts);
}

void stats_pass(struct stage_stats *stats, enum stats_wait wait, int64_t tokens, int64_t waited_ns)
{
    pthread_mutex_lock(&stats->lock);
    stats->tokens[wait] += tokens;
    if (waited_ns >= 0) {
        hdr_record_value(stats->all[wait], waited_ns);
        hdr_record_value(stats->recent[wait], waited_ns);
    }
    pthread_mutex_unlock(&stats->lock);
}

void stats_count(struct stage_stats *stats, const char *group, const char *name)
{
    pthread_mutex_lock(&stats->lock);
    json_t *counts = json_object_get(stats->counts, group);
    json_object_set_new(counts, name,
                        json_integer(json_integer_value(json_object_get(counts, name)) + 1));
    pthread_mutex_unlock(&stats->lock);
}

void stats_failure(struct stage_stats *stats, const struct error *error)
{
    struct error shown = *error;
    const char *name = error_status_name(error->status);
    text_make_printable(shown.message);
    stats_count(stats, "errors", name);
    pthread_mutex_lock(&stats->lock);
    json_t *causes = json_object_get(stats->counts, "causes");
    if (!json_object_get(causes, name))
        json_object_set_new(causes, name, json_string(shown.message));
    pthread_mutex_unlock(&stats->lock);
}

static json_t *percentiles(const struct hdr_histogram *histogram)
{
    return histogram->total_count ? latency_json(histogram) : json_null();
}

json_t *stats_take_recent(struct stage_stats *stats, double seconds)
{
    pthread_mutex_lock(&stats->lock);
    const int64_t tokens = stats->tokens[STATS_FIRST] + stats->tokens[STATS_STEP];
    json_t *point =
        json_pack("{sf}", "tokens_per_s", (double)(tokens - stats->earlier_tokens) / seconds);
    stats->earlier_tokens = tokens;
    for (int wait = 0; wait < STATS_WAIT_COUNT; wait++) {
        json_object_set_new(point, stats_keys[wait], percentiles(stats->recent[wait]));
        hdr_reset(stats->recent[wait]);
    }
    pthread_mutex_unlock(&stats->lock);
    return point;
}

/* [percentile, microseconds], ever closer towards the tail, as far as the samples go. */
static json_t *curve(const struct hdr_histogram *histogram)
{
    json_t *points = json_array();
    for (int i = 1; i <= CURVE_NINES * CURVE_POINTS_PER_NINE; i++) {
        const double above = pow(10, -(double)i / CURVE_POINTS_PER_NINE);
        const double percentile = 100 * (1 - above);
        if (above * (double)histogram->total_count >= 1)
            json_array_append_new(points,
                                  json_pack("[ff]", percentile, latency_us(histogram, percentile)));
    }
    return points;
}

json_t *stats_report(struct stage_stats *stats, double seconds)
{
    const json_int_t prefill = stats->tokens[STATS_FIRST];
    const json_int_t decode = stats->tokens[STATS_STEP];
    json_t *report = json_pack(
        "{sf sI sI sf sf sf}", "seconds", seconds, "prefill_tokens", prefill, "decode_tokens",
        decode, "tokens_per_s", (double)(prefill + decode) / seconds, "prefill_tokens_per_s",
        (double)prefill / seconds, "decode_tokens_per_s", (double)decode / seconds);
    json_t *curves = json_object();
    for (int wait = 0; wait < STATS_WAIT_COUNT; wait++) {
        json_object_set_new(report, stats_keys[wait], percentiles(stats->all[wait]));
        json_object_set_new(curves, stats_keys[wait], curve(stats->all[wait]));
    }
    json_object_update(report, stats->counts);
    json_object_set_new(report, "curves", curves);
    return report;
}

#include "clients/bench/load/stats.h"

#include "protocol/base/text.h"

#include <math.h>

enum {
    CURVE_POINTS_PER_NINE = 8,
    CURVE_NINES = 4
};

static const char *const keys[STATS_WAIT_COUNT] = {"first_output_us", "step_us"};

void stats_init(struct stats *stats)
{
    *stats = (struct stats){PTHREAD_MUTEX_INITIALIZER,
                            {histogram_create(), histogram_create()},
                            {histogram_create(), histogram_create()},
                            .counts = json_pack("{s{} s{} s{} s{} s{}}", "tiers", "prefixes",
                                                "saved_tokens", "errors", "causes")};
}

void stats_destroy(struct stats *stats)
{
    for (int wait = 0; wait < STATS_WAIT_COUNT; wait++) {
        hdr_close(stats->all[wait]);
        hdr_close(stats->recent[wait]);
    }
    json_decref(stats->counts);
}

void stats_add_tokens(struct stats *stats, enum stats_wait wait, int64_t tokens, int64_t waited_ns)
{
    if (!stats)
        return;
    pthread_mutex_lock(&stats->lock);
    stats->tokens[wait] += tokens;
    if (waited_ns >= 0) {
        hdr_record_value(stats->all[wait], waited_ns);
        hdr_record_value(stats->recent[wait], waited_ns);
    }
    pthread_mutex_unlock(&stats->lock);
}

void stats_count(struct stats *stats, const char *group, const char *name, int64_t count)
{
    if (!stats)
        return;
    pthread_mutex_lock(&stats->lock);
    json_t *counts = json_object_get(stats->counts, group);
    json_object_set_new(counts, name,
                        json_integer(json_integer_value(json_object_get(counts, name)) + count));
    pthread_mutex_unlock(&stats->lock);
}

void stats_add_failure(struct stats *stats, const struct error *error)
{
    if (!stats)
        return;
    struct error shown = *error;
    const char *name = error_status_name(error->status);
    text_make_printable(shown.message);
    stats_count(stats, "errors", name, 1);
    pthread_mutex_lock(&stats->lock);
    json_t *causes = json_object_get(stats->counts, "causes");
    if (!json_object_get(causes, name))
        json_object_set_new(causes, name, json_string(shown.message));
    pthread_mutex_unlock(&stats->lock);
}

json_t *stats_take_recent(struct stats *stats, double seconds)
{
    pthread_mutex_lock(&stats->lock);
    const int64_t tokens = stats->tokens[STATS_FIRST] + stats->tokens[STATS_STEP];
    json_t *point =
        json_pack("{sf}", "tokens_per_s", (double)(tokens - stats->earlier_tokens) / seconds);
    stats->earlier_tokens = tokens;
    for (int wait = 0; wait < STATS_WAIT_COUNT; wait++) {
        json_object_set_new(point, keys[wait], histogram_json(stats->recent[wait]));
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
            json_array_append_new(
                points, json_pack("[ff]", percentile, histogram_us(histogram, percentile)));
    }
    return points;
}

json_t *stats_report(struct stats *stats, double seconds)
{
    const json_int_t prefill = stats->tokens[STATS_FIRST];
    const json_int_t decode = stats->tokens[STATS_STEP];
    json_t *report = json_pack(
        "{sf sI sI sf sf sf}", "seconds", seconds, "prefill_tokens", prefill, "decode_tokens",
        decode, "tokens_per_s", (double)(prefill + decode) / seconds, "prefill_tokens_per_s",
        (double)prefill / seconds, "decode_tokens_per_s", (double)decode / seconds);
    json_t *curves = json_object();
    for (int wait = 0; wait < STATS_WAIT_COUNT; wait++) {
        json_object_set_new(report, keys[wait], histogram_json(stats->all[wait]));
        json_object_set_new(curves, keys[wait], curve(stats->all[wait]));
    }
    json_object_update(report, stats->counts);
    json_object_set_new(report, "curves", curves);
    return report;
}

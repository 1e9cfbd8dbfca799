#include "clients/bench/load/stats.h"

#include "protocol/base/text.h"

#include <math.h>

enum {
    CURVE_POINTS_PER_NINE = 8,
    CURVE_NINES = 4
};

const char *const tally_keys[TALLY_WAIT_COUNT] = {"first_output_us", "step_us"};

recurd_status tally_init(struct tally *tally, struct error *error)
{
    *tally = (struct tally){
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .counts = json_pack("{s{} s{} s{} s{}}", "tiers", "prefixes", "errors", "causes")};
    for (int wait = 0; wait < TALLY_WAIT_COUNT; wait++)
        if (latency_create(&tally->all[wait], error) || latency_create(&tally->recent[wait], error))
            return error->status;
    return RECURD_OK;
}

void tally_destroy(struct tally *tally)
{
    for (int wait = 0; wait < TALLY_WAIT_COUNT; wait++) {
        latency_destroy(tally->all[wait]);
        latency_destroy(tally->recent[wait]);
    }
    json_decref(tally->counts);
}

void tally_pass(struct tally *tally, enum tally_wait wait, int64_t tokens, int64_t waited_ns)
{
    pthread_mutex_lock(&tally->lock);
    tally->tokens[wait] += tokens;
    if (waited_ns >= 0) {
        hdr_record_value(tally->all[wait], waited_ns);
        hdr_record_value(tally->recent[wait], waited_ns);
    }
    pthread_mutex_unlock(&tally->lock);
}

void tally_count(struct tally *tally, const char *group, const char *name)
{
    pthread_mutex_lock(&tally->lock);
    json_t *counts = json_object_get(tally->counts, group);
    json_object_set_new(counts, name,
                        json_integer(json_integer_value(json_object_get(counts, name)) + 1));
    pthread_mutex_unlock(&tally->lock);
}

void tally_failure(struct tally *tally, const struct error *error)
{
    struct error shown = *error;
    const char *name = error_status_name(error->status);
    text_make_printable(shown.message);
    tally_count(tally, "errors", name);
    pthread_mutex_lock(&tally->lock);
    json_t *causes = json_object_get(tally->counts, "causes");
    if (!json_object_get(causes, name))
        json_object_set_new(causes, name, json_string(shown.message));
    pthread_mutex_unlock(&tally->lock);
}

static json_t *percentiles(const struct hdr_histogram *histogram)
{
    return histogram->total_count ? latency_json(histogram) : json_null();
}

json_t *tally_take_recent(struct tally *tally, double seconds)
{
    pthread_mutex_lock(&tally->lock);
    const int64_t tokens = tally->tokens[TALLY_FIRST] + tally->tokens[TALLY_STEP];
    json_t *point =
        json_pack("{sf}", "tokens_per_s", (double)(tokens - tally->earlier_tokens) / seconds);
    tally->earlier_tokens = tokens;
    for (int wait = 0; wait < TALLY_WAIT_COUNT; wait++) {
        json_object_set_new(point, tally_keys[wait], percentiles(tally->recent[wait]));
        hdr_reset(tally->recent[wait]);
    }
    pthread_mutex_unlock(&tally->lock);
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

json_t *tally_report(struct tally *tally, double seconds)
{
    const json_int_t prefill = tally->tokens[TALLY_FIRST];
    const json_int_t decode = tally->tokens[TALLY_STEP];
    json_t *report = json_pack(
        "{sf sI sI sf sf sf}", "seconds", seconds, "prefill_tokens", prefill, "decode_tokens",
        decode, "tokens_per_s", (double)(prefill + decode) / seconds, "prefill_tokens_per_s",
        (double)prefill / seconds, "decode_tokens_per_s", (double)decode / seconds);
    json_t *curves = json_object();
    for (int wait = 0; wait < TALLY_WAIT_COUNT; wait++) {
        json_object_set_new(report, tally_keys[wait], percentiles(tally->all[wait]));
        json_object_set_new(curves, tally_keys[wait], curve(tally->all[wait]));
    }
    json_object_update(report, tally->counts);
    json_object_set_new(report, "curves", curves);
    return report;
}

/* The commands that show the daemon's metrics: as they stand, and as rates on a live screen. */
#include "clients/cli/arguments.h"
#include "clients/cli/print.h"
#include "clients/cli/samples.h"
#include "protocol/base/clock.h"
#include "protocol/base/size.h"

#include <math.h>
#include <poll.h>
#include <unistd.h>

static const char *const lanes[] = {"step", "prefill"};
static const char *const tiers[] = {"device", "host", "disk"};

struct frame {
    json_t *now;
    json_t *growth;
    double seconds;
};

static json_t *rounded(double value)
{
    return isfinite(value) ? json_real(round(value * 1000) / 1000) : json_null();
}

static json_t *gauge(const struct frame *frame, const char *name)
{
    return json_integer((json_int_t)samples_sum(frame->now, "%s", name));
}

static json_t *rate(const struct frame *frame, const char *name)
{
    return rounded(samples_sum(frame->growth, "%s", name) / frame->seconds);
}

static double growth_in(const struct frame *frame, const char *name, const char *part,
                        const char *lane)
{
    return samples_sum(frame->growth, "%s_%s{lane=\"%s\"}", name, part, lane);
}

static json_t *mean(const struct frame *frame, const char *name, const char *lane, double scale)
{
    return rounded(scale * growth_in(frame, name, "sum", lane) /
                   growth_in(frame, name, "count", lane));
}

static json_t *latency_ms(const struct frame *frame, const char *lane, double quantile)
{
    return rounded(1e3 *
                   samples_quantile(frame->growth, "request_duration_seconds", lane, quantile));
}

static json_t *describe_lane(const struct frame *frame, const char *lane)
{
    const double requests = growth_in(frame, "request_duration_seconds", "count", lane);
    const double tokens = growth_in(frame, "batch_tokens", "sum", lane);
    json_t *row = json_pack("{s:s}", "lane", lane);
    json_object_set_new(row, "requests_per_s", rounded(requests / frame->seconds));
    json_object_set_new(row, "tokens_per_s", rounded(tokens / frame->seconds));
    json_object_set_new(row, "p50_ms", latency_ms(frame, lane, 0.5));
    json_object_set_new(row, "p99_ms", latency_ms(frame, lane, 0.99));
    json_object_set_new(row, "queue_ms", mean(frame, "queue_duration_seconds", lane, 1e3));
    json_object_set_new(row, "kernel_ms", mean(frame, "kernel_duration_seconds", lane, 1e3));
    json_object_set_new(row, "transfer_ms", mean(frame, "transfer_duration_seconds", lane, 1e3));
    json_object_set_new(row, "batch", mean(frame, "batch_sequences", lane, 1));
    return row;
}

static json_t *describe_tier(const struct frame *frame, const char *tier)
{
    const double used = samples_sum(frame->now, "%s_used_bytes", tier);
    const double capacity = samples_sum(frame->now, "%s_budget_bytes", tier);
    return json_pack("{s:s, s:I, s:I}", "tier", tier, "used_bytes", (json_int_t)used,
                     "budget_bytes", (json_int_t)capacity);
}

static json_t *describe(const struct frame *frame)
{
    json_t *result = json_object();
    static const char *const gauges[] = {"connections", "open_requests", "sequences", "leases",
                                         "resident_memory_bytes"};
    static const char *const rates[][2] = {
        {"cpu_cores", "cpu_seconds_total"}, {"requests_per_s", "requests_total"},
        {"errors_per_s", "errors_total"},   {"busy_per_s", "errors_total{status=\"busy\"}"},
        {"spills_per_s", "spills_total"},   {"restores_per_s", "restores_total"},
        {"saves_per_s", "saves_total"},
    };
    for (size_t i = 0; i < sizeof gauges / sizeof gauges[0]; i++)
        json_object_set_new(result, gauges[i], gauge(frame, gauges[i]));
    for (size_t i = 0; i < sizeof rates / sizeof rates[0]; i++)
        json_object_set_new(result, rates[i][0], rate(frame, rates[i][1]));
    json_t *lane_rows = json_array();
    json_t *tier_rows = json_array();
    for (size_t i = 0; i < sizeof lanes / sizeof lanes[0]; i++)
        json_array_append_new(lane_rows, describe_lane(frame, lanes[i]));
    for (size_t i = 0; i < sizeof tiers / sizeof tiers[0]; i++)
        json_array_append_new(tier_rows, describe_tier(frame, tiers[i]));
    json_object_set_new(result, "lanes", lane_rows);
    json_object_set_new(result, "tiers", tier_rows);
    return result;
}

/* Leaves `result` without its tables. */
static void show(json_t *result, bool json, bool live)
{
    static const char *const tables[] = {"lanes", "tiers"};
    if (live)
        fputs("\033[H\033[J", stdout);
    for (size_t i = 0; !json && i < sizeof tables / sizeof tables[0]; i++) {
        print_result(json_object_get(result, tables[i]), false);
        json_object_del(result, tables[i]);
        if (live)
            putchar('\n');
    }
    print_result(result, json);
    fflush(stdout);
}

static recurd_status top(struct invocation *invocation, struct error *error)
{
    const bool json = arguments_switch(invocation, "json");
    const bool live = !json && isatty(STDOUT_FILENO);
    double interval_s = 1;
    double count = live ? 0 : 1;
    if (arguments_number(invocation, "interval", &interval_s, error) ||
        arguments_number(invocation, "count", &count, error))
        return error->status;
    if (!(interval_s >= 0.01 && interval_s <= 86400) || count < 0)
        return error_set(error, RECURD_INVALID,
                         "--interval must be 0.01 to 86400 seconds, and --count 0 or more");

    json_t *before = NULL;
    int64_t before_ns = clock_now_ns();
    recurd_status status = samples_fetch(invocation->client, &before, error);
    for (int64_t shown = 0; !status && !ferror(stdout) && (count == 0 || (double)shown < count);) {
        poll(NULL, 0, (int)(interval_s * 1000));
        const int64_t now_ns = clock_now_ns();
        struct frame frame = {.seconds = (double)(now_ns - before_ns) / 1e9};
        status = samples_fetch(invocation->client, &frame.now, error);
        frame.growth = samples_subtract(frame.now, before);
        /* After a restart the counters begin anew. */
        if (!status && samples_sum(frame.growth, "uptime_seconds") >= 0) {
            json_t *result = describe(&frame);
            show(result, json, live);
            json_decref(result);
            shown++;
        }
        json_decref(frame.growth);
        json_decref(before);
        before = frame.now;
        before_ns = now_ns;
    }
    json_decref(before);
    return status;
}

static recurd_status metrics(struct invocation *invocation, struct error *error)
{
    return samples_fetch(invocation->client, &invocation->result, error);
}

const struct command command_top = {
    .name = "top",
    .summary = "Watch rates, latencies, batches and tiers",
    .flags =
        (const struct flag[]){
            {"interval", "SECONDS", .help = "between two screens (default: 1)"},
            {"count", "N", .help = "screens, or 0 for no end (default: 0 on a terminal, else 1)"},
            {0},
        },
    .run = top,
};

const struct command command_metrics = {
    .name = "metrics",
    .summary = "Show every metric, as /metrics does",
    .run = metrics,
};

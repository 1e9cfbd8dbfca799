/* The commands that show the daemon's metrics: as they stand, and as rates on a live screen. */
#include "clients/cli/command.h"
#include "clients/cli/print.h"
#include "clients/cli/samples.h"
#include "protocol/base/clock.h"
#include "protocol/base/size.h"

#include <math.h>
#include <poll.h>
#include <unistd.h>

/* One screen: the latest metrics, and how they have grown since the screen before. */
struct frame {
    json_t *now;
    json_t *growth;
    double seconds;
};

static json_t *rounded(double value)
{
    return isfinite(value) ? json_real(round(value * 1000) / 1000) : json_null();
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
        json_object_set_new(result, gauges[i],
                            json_integer((json_int_t)samples_sum(frame->now, "%s", gauges[i])));
    for (size_t i = 0; i < sizeof rates / sizeof rates[0]; i++)
        json_object_set_new(
            result, rates[i][0],
            rounded(samples_sum(frame->growth, "%s", rates[i][1]) / frame->seconds));
    json_object_set_new(
        result, "lanes",
        json_pack("[oo]", describe_lane(frame, "step"), describe_lane(frame, "prefill")));
    json_object_set_new(result, "tiers",
                        json_pack("[ooo]", describe_tier(frame, "device"),
                                  describe_tier(frame, "host"), describe_tier(frame, "disk")));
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

recurd_status command_top(struct invocation *invocation, struct error *error)
{
    const bool json = invocation->args.json;
    const bool live = !json && isatty(STDOUT_FILENO);
    const int64_t count = invocation->args.count >= 0 ? invocation->args.count : live ? 0 : 1;
    json_t *before = NULL;
    int64_t before_ns = clock_now_ns();
    recurd_status status = samples_fetch(invocation->client, &before, error);
    for (int64_t shown = 0; !status && !ferror(stdout) && (count == 0 || shown < count);) {
        poll(NULL, 0, (int)invocation->args.interval_ms);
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

recurd_status command_metrics(struct invocation *invocation, struct error *error)
{
    return samples_fetch(invocation->client, &invocation->result, error);
}

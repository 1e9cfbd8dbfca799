#include "server/observe/request_stats.h"

#include "protocol/base/clock.h"
#include "server/observe/log.h"

#include <assert.h>

enum {
    MAX_FIELDS = 12
};

static double to_ms(int64_t ns)
{
    const int64_t us = ns / 1000;
    return (double)us / 1000;
}

/* Of a request with several advances or sequences, the first is named. */
static size_t describe_advance(const struct advance_request *body, struct log_field *fields)
{
    if (body->advances.count == 0)
        return 0;
    const struct advance_entry *first = body->advances.items;
    const struct claim *claims = first->sequences.items;
    size_t count = 0;
    fields[count++] = (struct log_field){"model", first->model};
    fields[count++] = (struct log_field){"layer", .number = first->layer};
    fields[count++] = (struct log_field){"sequences", .number = (double)first->sequences.count};
    if (first->sequences.count > 0 && claims[0].id)
        fields[count++] = (struct log_field){"id", claims[0].id};
    return count;
}

static void log_slow(const struct request_summary *request, int64_t elapsed_ns)
{
    struct log_field fields[MAX_FIELDS] = {
        {"command", request->body ? command_name(request->command) : "unread"},
        {"status", error_status_name(request->status)},
        {"total_ms", .number = to_ms(elapsed_ns)},
        {"bytes", .number = (double)request->request_bytes},
        {"caller", .number = request->caller},
    };
    size_t count = 0;
    while (fields[count].name)
        count++;
    if (request->tenant[0])
        fields[count++] = (struct log_field){"tenant", request->tenant};
    if (request->started_ns)
        fields[count++] = (struct log_field){
            "queue_ms", .number = to_ms(request->started_ns - request->arrived_ns)};
    if (request->command == COMMAND_ADVANCE)
        count += describe_advance(request->body, &fields[count]);
    log_fields(LOG_LEVEL_WARNING, "slow request", fields, count);
}

void request_stats_add(struct request_stats *stats, const struct request_summary *request)
{
    static struct log_throttle throttle;
    const recurd_status status = request->status;
    const int64_t elapsed_ns = clock_now_ns() - request->arrived_ns;
    const int lane = request->lane;
    assert((int)status < STATS_STATUSES);
    stats->answered++;
    stats->failures += status != RECURD_OK;
    stats->requests[request->command]++;
    stats->request_ns[request->command] += elapsed_ns;
    stats->received_bytes += (int64_t)request->request_bytes;
    stats->sent_bytes += (int64_t)request->reply_bytes;
    if (status)
        stats->errors[status]++;
    else
        histogram_add_time(&stats->latency[lane], elapsed_ns);
    if (request->started_ns && lane != STATS_NO_LANE)
        histogram_add_time(&stats->queue[lane], request->started_ns - request->arrived_ns);

    if (stats->slow_ms > 0 && elapsed_ns >= stats->slow_ms * 1000000) {
        stats->slow_requests++;
        if (log_throttle_allows(&throttle))
            log_slow(request, elapsed_ns);
    }
}

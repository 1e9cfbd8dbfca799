/* Counts each request as it is answered, and logs it if it was slow. Loop thread only. */
#ifndef SERVER_OBSERVE_REQUEST_STATS_H
#define SERVER_OBSERVE_REQUEST_STATS_H

#include "protocol/wire/command.h"
#include "server/observe/histogram.h"
#include "server/sched/scheduler.h"

enum {
    STATS_UNREAD = COMMAND_COUNT, /* the command of a request that was refused undecoded */
    STATS_NO_LANE = LANE_COUNT,
    STATS_STATUSES = 64
};

struct request_stats {
    int64_t slow_ms; /* a request that takes this long is slow; 0 is never */
    int64_t received;
    int64_t answered;
    int64_t failures;
    int64_t requests[STATS_UNREAD + 1];
    int64_t request_ns[STATS_UNREAD + 1]; /* from their arrival to their reply */
    int64_t errors[STATS_STATUSES];
    int64_t slow_requests;
    int64_t received_bytes;
    int64_t sent_bytes;
    struct histogram latency[STATS_NO_LANE + 1]; /* of the requests that succeeded */
    struct histogram queue[LANE_COUNT];
};

struct request_summary {
    int command;
    const void *body;
    recurd_status status;
    uint32_t caller;
    const char *tenant;
    int lane;
    int64_t arrived_ns;
    int64_t started_ns; /* of its first launch; 0 if it had none */
    size_t request_bytes;
    size_t reply_bytes;
};

void request_stats_add(struct request_stats *stats, const struct request_summary *request);

static inline int64_t request_stats_open(const struct request_stats *stats)
{
    return stats->received - stats->answered;
}

#endif

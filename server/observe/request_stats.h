/* What is noted of each request as it is answered: a few counts, and a log line if it was slow. */
#ifndef SERVER_OBSERVE_REQUEST_STATS_H
#define SERVER_OBSERVE_REQUEST_STATS_H

#include "protocol/wire/command.h"
#include "server/observe/histogram.h"
#include "server/sched/scheduler.h"

struct request;

enum {
    STATS_UNREAD = COMMAND_COUNT, /* the command of a request that was refused undecoded */
    STATS_NO_LANE = LANE_COUNT,
    STATS_STATUSES = 64
};

struct request_stats {
    int64_t requests[STATS_UNREAD + 1];
    int64_t errors[STATS_STATUSES];
    int64_t slow_requests;
    int64_t received_bytes;
    int64_t sent_bytes;
    struct histogram latency[STATS_NO_LANE + 1]; /* of the requests that succeeded */
    struct histogram queue[LANE_COUNT];
};

void request_stats_record(struct request_stats *request_stats, const struct request *request,
                          size_t reply_bytes);

#endif

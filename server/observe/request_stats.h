/* What is noted of each request as it is answered: a few counts, and a log line if it was slow. */
#ifndef SERVER_OBSERVE_REQUEST_STATS_H
#define SERVER_OBSERVE_REQUEST_STATS_H

#include "protocol/wire/command.h"
#include "server/observe/histogram.h"
#include "server/sched/scheduler.h"

struct request;

enum {
    TALLY_UNREAD = COMMAND_COUNT, /* the command of a request that was refused undecoded */
    TALLY_NO_LANE = LANE_COUNT,
    TALLY_STATUSES = 64
};

struct request_tally {
    int64_t requests[TALLY_UNREAD + 1];
    int64_t errors[TALLY_STATUSES];
    int64_t slow_requests;
    int64_t received_bytes;
    int64_t sent_bytes;
    struct histogram latency[TALLY_NO_LANE + 1]; /* of the requests that succeeded */
    struct histogram queue[LANE_COUNT];
};

void tally_request(struct request_tally *tally, const struct request *request, size_t reply_bytes);

#endif

/*
 * Holds each caller to its limits, and lets its requests in one at a time, in the order sent. A
 * large request is checked off the loop, and only its own caller's later requests wait for that.
 */
#ifndef SERVER_REQUEST_INTAKE_H
#define SERVER_REQUEST_INTAKE_H

#include "server/net/transport.h"

#include <sys/queue.h>

struct server;
struct request;

enum {
    INTAKE_BUCKETS = 1024,
    INTAKE_MESSAGES_IN_FLIGHT = 2 /* a caller's bytes in flight, in messages of the largest size */
};

/* Requests that were received, and whose replies are not yet on their way. */
struct intake_load {
    int64_t requests;
    int64_t bytes;
};

struct intake {
    struct server *server;
    LIST_HEAD(caller_bucket, caller)
    callers[INTAKE_BUCKETS]; /* connected, or with a request open */
    struct intake_load load;
    int64_t loaded_callers;
    uv_timer_t auth_timer; /* disconnects callers without a valid token */
};

/* Returns what a transport needs to feed the intake. */
struct transport_config intake_init(struct intake *intake, struct server *server);
void intake_destroy(struct intake *intake);

/* The caller's request that request_start() left unfinished is now accepted or refused. */
void intake_resume(struct intake *intake, uint32_t caller);

#endif

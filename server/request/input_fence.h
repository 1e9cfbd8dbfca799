/*
 * Holds a request until its caller's stream signals that the inputs are ready. That is before it is
 * accepted: it has no ticket yet, so only the same caller's later requests wait with it, and giving
 * up changes nothing.
 */
#ifndef SERVER_REQUEST_INPUT_FENCE_H
#define SERVER_REQUEST_INPUT_FENCE_H

#include "protocol/wire/command.h"

#include <sys/queue.h>
#include <uv.h>

struct request;
struct server;

/* Part of a request. It is all zero if there is nothing to wait for. */
struct fence_wait {
    uint64_t tether;
    struct ready_signal signal;
    uint64_t deadline_ms;
};

struct input_fence {
    struct server *server;
    STAILQ_HEAD(held_requests, request) held;
    uv_idle_t spinner; /* looks at first, when the signal is likely to come soon */
    uv_timer_t ticker; /* and this after that */
    uint64_t spin_until_ns;
};

void input_fence_init(struct input_fence *input_fence, struct server *server);

/* Checks a request's signal, which may be absent, and fills its pass. */
recurd_status input_fence_expect(struct request *request, uint64_t tether,
                                 const struct ready_signal *signal);

/* If this returns true, request_resume() follows later. Either way the request may have failed. */
bool input_fence_holds(struct input_fence *input_fence, struct request *request);

#endif

/*
 * Holds a request until its caller's stream signals that the inputs are ready. The request has no
 * ticket yet, so only the same caller's later requests wait with it, and giving up changes nothing.
 * The wait fails when its time is up, its tether closes, or the daemon stops. Loop thread only.
 */
#ifndef SERVER_REQUEST_INPUT_FENCE_H
#define SERVER_REQUEST_INPUT_FENCE_H

#include "server/net/tethers.h"

/* A request's wait. It is all zero if there is nothing to wait for. */
struct fence_wait {
    STAILQ_ENTRY(fence_wait) link;
    uint64_t tether;
    struct ready_signal signal;
    int64_t timeout_at_ns;
    int64_t until_ns;
    struct error *error;
};

STAILQ_HEAD(fence_waits, fence_wait);

struct input_fence {
    const struct tethers *tethers;
    bool may_spin;
    bool closed; /* set when the daemon stops; every wait then fails */
    struct fence_waits held;
    struct fence_waits released;
    uv_idle_t spinner; /* polls at first, when the signal is likely to come soon */
    uv_timer_t ticker; /* polls after that */
    int64_t spin_until_ns;
};

void input_fence_init(struct input_fence *fence, uv_loop_t *loop, const struct tethers *tethers,
                      bool may_spin);

/* Checks a request's signal, which may be absent, and fills its wait. */
recurd_status input_fence_expect(struct fence_wait *wait, uint64_t tether,
                                 const struct ready_signal *signal, struct error *error);

/*
 * Returns true if the request is held. A failure, now or later, fills `error`. At `until_ns` the
 * request is handed back without one, for the pipeline to refuse as expired.
 */
bool input_fence_must_wait(struct input_fence *fence, struct fence_wait *wait, int64_t until_ns,
                           struct error *error);

/* Hands back a request whose wait is over, or returns NULL. */
struct fence_wait *input_fence_next(struct input_fence *fence);

#endif

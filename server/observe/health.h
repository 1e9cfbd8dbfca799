/*
 * Tells a device that is lost from a call that merely failed. After a fault a CUDA context fails
 * everything until its process ends, so the test is whether an empty stream still works. If it does
 * not, `on_failure` is called, once, and the daemon stops.
 */
#ifndef SERVER_OBSERVE_HEALTH_H
#define SERVER_OBSERVE_HEALTH_H

#include "kernels/device.h"

#include <uv.h>

struct health {
    struct device_stream *stream;
    struct device_event *event;
    uv_timer_t pulse;
    bool suspect;
    bool failed; /* for good; `cause` says how */
    struct error cause;
    void (*on_failure)(void *context);
    void *context;
};

/* The pulse also feeds systemd's watchdog. Call health_destroy() even if this fails. */
recurd_status health_init(struct health *health, uv_loop_t *loop, struct device *device,
                          void (*on_failure)(void *context), void *context, struct error *error);
void health_destroy(struct health *health);

/* Something failed with RECURD_DEVICE. The test follows at the loop's next turn. */
void health_suspect(struct health *health);

#endif

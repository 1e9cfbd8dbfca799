#include "server/observe/health.h"

#include "server/observe/supervisor.h"

enum {
    PULSE_MS = 1000
};

/*
 * The test is queued only after a call has failed, since it takes a turn on the GPU from callers
 * who share it. A poll alone still reports a fault that the driver knows of.
 */
static void on_pulse(uv_timer_t *pulse)
{
    struct health *health = pulse->data;
    bool done = false;
    supervisor_tell("WATCHDOG=1");
    recurd_status status = device_event_poll(health->event, &done, &health->cause);
    if (status == RECURD_OK && done && health->suspect) {
        health->suspect = false;
        status = device_event_record(health->event, health->stream, &health->cause);
    }
    if (status == RECURD_DEVICE) {
        health->failed = true;
        uv_timer_stop(pulse);
        health->on_failure(health->context);
    }
}

recurd_status health_init(struct health *health, uv_loop_t *loop, struct device *device,
                          void (*on_failure)(void *context), void *context, struct error *error)
{
    *health = (struct health){.on_failure = on_failure, .context = context};
    if (device_stream_create(device, &health->stream, error) ||
        device_event_create(device, &health->event, error) ||
        device_event_record(health->event, health->stream, error))
        return error->status;
    uv_timer_init(loop, &health->pulse);
    health->pulse.data = health;
    uv_timer_start(&health->pulse, on_pulse, PULSE_MS, PULSE_MS);
    return RECURD_OK;
}

void health_destroy(struct health *health)
{
    device_stream_destroy(health->stream);
    device_event_destroy(health->event);
}

void health_suspect(struct health *health)
{
    health->suspect = true;
    if (!health->failed)
        uv_timer_start(&health->pulse, on_pulse, 0, PULSE_MS);
}

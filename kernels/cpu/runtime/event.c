/*
 * Recording an event queues a job that notes the time and wakes whoever waits.
 * A wait fails at its time-out, and an event cannot be recorded in a graph.
 */
#include "kernels/cpu/cpu.h"
#include "protocol/base/clock.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

enum {
    SPIN_NS = 200000 /* a wait shorter than this is not worth the delay of waking from sleep */
};

struct cpu_event {
    struct device_event base;
    pthread_mutex_t lock;
    pthread_cond_t reached;
    atomic_int pending; /* records that the stream has yet to reach; falls under the lock */
    int64_t reached_ns;
    bool abandoned;
};

struct event_job {
    struct job job;
    struct cpu_event *event;
};

static bool is_done(struct cpu_event *event)
{
    return atomic_load(&event->pending) == 0;
}

recurd_status cpu_event_create(struct device *device, struct device_event **event,
                               struct error *error)
{
    struct cpu_event *self = calloc(1, sizeof *self);
    if (!self)
        return error_set(error, RECURD_NO_MEMORY, "no memory for an event");
    self->base.device = device;
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(&self->reached, &attributes);
    pthread_condattr_destroy(&attributes);
    pthread_mutex_init(&self->lock, NULL);
    *event = &self->base;
    return RECURD_OK;
}

/* Called with the lock. Whichever comes last, the owner or a record, frees the event. */
static void unlock_or_free(struct cpu_event *event)
{
    const bool unused = event->abandoned && is_done(event);
    pthread_mutex_unlock(&event->lock);
    if (unused) {
        pthread_cond_destroy(&event->reached);
        pthread_mutex_destroy(&event->lock);
        free(event);
    }
}

void cpu_event_destroy(struct device_event *event)
{
    struct cpu_event *self = (struct cpu_event *)event;
    pthread_mutex_lock(&self->lock);
    self->abandoned = true;
    unlock_or_free(self);
}

static void reach(const struct job *job, int64_t item, void *scratch)
{
    (void)item;
    (void)scratch;
    struct cpu_event *event = ((const struct event_job *)job)->event;
    pthread_mutex_lock(&event->lock);
    event->reached_ns = clock_now_ns();
    atomic_fetch_sub(&event->pending, 1);
    pthread_cond_broadcast(&event->reached);
    unlock_or_free(event);
}

recurd_status cpu_event_record(struct device_event *event, struct device_stream *stream,
                               struct error *error)
{
    if (cpu_stream_is_recording(stream))
        return error_set(error, RECURD_INVALID, "an event cannot be part of a graph");
    struct cpu_event *self = (struct cpu_event *)event;
    const struct event_job record = {{.run = reach, .bytes = sizeof record, .items = 1}, self};
    atomic_fetch_add(&self->pending, 1);
    const recurd_status status = cpu_stream_submit(stream, &record.job, error);
    if (status)
        atomic_fetch_sub(&self->pending, 1);
    return status;
}

recurd_status cpu_event_poll(struct device_event *event, bool *done, struct error *error)
{
    (void)error;
    struct cpu_event *self = (struct cpu_event *)event;
    /* A caller that polls in a loop would otherwise take a processor from the work it awaits. */
    if (!is_done(self))
        sched_yield();
    *done = is_done(self);
    return RECURD_OK;
}

recurd_status cpu_event_wait(struct device_event *event, int timeout_ms, struct error *error)
{
    struct cpu_event *self = (struct cpu_event *)event;
    const int64_t start_ns = clock_now_ns();
    while (timeout_ms > 0 && !is_done(self) && clock_now_ns() - start_ns < SPIN_NS)
        sched_yield();

    const int64_t deadline_ns = start_ns + (int64_t)timeout_ms * 1000000;
    const struct timespec deadline = {deadline_ns / 1000000000, deadline_ns % 1000000000};
    pthread_mutex_lock(&self->lock);
    for (int expired = 0; !expired && !is_done(self);)
        expired = pthread_cond_timedwait(&self->reached, &self->lock, &deadline);
    pthread_mutex_unlock(&self->lock);
    if (!is_done(self))
        return error_set(error, RECURD_TIMEOUT, "the CPU is still working after %d ms", timeout_ms);
    return RECURD_OK;
}

recurd_status cpu_event_elapsed(struct device_event *start, struct device_event *end,
                                double *elapsed_us, struct error *error)
{
    struct cpu_event *first = (struct cpu_event *)start;
    struct cpu_event *last = (struct cpu_event *)end;
    if (!is_done(first) || !is_done(last) || !first->reached_ns || !last->reached_ns)
        return error_set(error, RECURD_INVALID, "both events must be recorded and done");
    *elapsed_us = (double)(last->reached_ns - first->reached_ns) / 1e3;
    return RECURD_OK;
}

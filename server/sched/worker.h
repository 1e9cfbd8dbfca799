/*
 * A thread that does one thing at a time for the loop. Work that waits for the device has threads
 * of its own, so that it never queues behind other work in libuv's pool.
 */
#ifndef SERVER_SCHED_WORKER_H
#define SERVER_SCHED_WORKER_H

#include "protocol/base/error.h"

#include <stdbool.h>
#include <uv.h>

typedef void worker_fn(void *context);

struct worker {
    uv_thread_t thread;
    uv_sem_t started;
    uv_sem_t finished;
    uv_async_t wake_loop;
    bool running;
    worker_fn *work; /* NULL while idle */
    worker_fn *done;
    void *context;
};

recurd_status worker_start(struct worker *worker, uv_loop_t *loop, struct error *error);

/* The worker must be idle, or all zero. Its handle is closed with the loop. */
void worker_stop(struct worker *worker);

/* Runs `work` on the thread, then `done` on the loop. The worker must be idle. */
void worker_run(struct worker *worker, worker_fn *work, worker_fn *done, void *context);

static inline bool worker_is_busy(const struct worker *worker)
{
    return worker->work != NULL;
}

#endif

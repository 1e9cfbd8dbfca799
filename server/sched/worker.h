/*
 * A thread that does one thing at a time for the loop: the work runs on the thread, and then its
 * `done` on the loop. Work that waits for the device has threads of its own, so that it never
 * queues behind other work in libuv's pool. Only starting the thread can fail.
 */
#ifndef SERVER_SCHED_WORKER_H
#define SERVER_SCHED_WORKER_H

#include "protocol/base/error.h"

#include <stdbool.h>
#include <sys/queue.h>
#include <uv.h>

enum {
    LOOP_MAX_BYTES = 256 << 10 /* the loop itself reads or copies at most this much at a time */
};

typedef void worker_fn(void *context);

/* Work that may have to queue. It belongs to its caller, and must last until `done` is called. */
struct chore {
    worker_fn *work;
    worker_fn *done;
    void *context;
    STAILQ_ENTRY(chore) link;
};

struct worker {
    uv_thread_t thread;
    uv_sem_t started;
    uv_sem_t finished;
    uv_async_t wake_loop;
    bool running;
    worker_fn *work; /* NULL while idle */
    worker_fn *done;
    void *context;
    STAILQ_HEAD(, chore) chores;
};

recurd_status worker_start(struct worker *worker, uv_loop_t *loop, struct error *error);

/* The worker must be idle, or all zero. Its handle is closed with the loop. */
void worker_stop(struct worker *worker);

/* Runs `work` on the thread, then `done` on the loop. The worker must be idle. */
void worker_run(struct worker *worker, worker_fn *work, worker_fn *done, void *context);

/* The same, after the chores that were queued before. */
void worker_queue(struct worker *worker, struct chore *chore);

static inline bool worker_is_busy(const struct worker *worker)
{
    return worker->work != NULL;
}

#endif

#include "server/sched/worker.h"

#include <assert.h>

static void serve(void *argument)
{
    struct worker *worker = argument;
    for (uv_sem_wait(&worker->started); worker->work; uv_sem_wait(&worker->started)) {
        worker->work(worker->context);
        uv_sem_post(&worker->finished);
        uv_async_send(&worker->wake_loop);
    }
}

static void start_chore(struct worker *worker)
{
    const struct chore *chore = STAILQ_FIRST(&worker->chores);
    if (!chore || worker_is_busy(worker))
        return;
    STAILQ_REMOVE_HEAD(&worker->chores, link);
    worker_run(worker, chore->work, chore->done, chore->context);
}

static void on_finished(uv_async_t *handle)
{
    struct worker *worker = handle->data;
    if (uv_sem_trywait(&worker->finished) != 0)
        return;
    worker->work = NULL;
    worker->done(worker->context);
    start_chore(worker);
}

recurd_status worker_start(struct worker *worker, uv_loop_t *loop, struct error *error)
{
    *worker = (struct worker){.wake_loop.data = worker};
    STAILQ_INIT(&worker->chores);
    uv_sem_init(&worker->started, 0);
    uv_sem_init(&worker->finished, 0);
    int failure = uv_async_init(loop, &worker->wake_loop, on_finished);
    if (!failure)
        failure = uv_thread_create(&worker->thread, serve, worker);
    if (failure)
        return error_set(error, RECURD_NO_MEMORY, "cannot start a thread: %s",
                         uv_strerror(failure));
    worker->running = true;
    return RECURD_OK;
}

void worker_stop(struct worker *worker)
{
    if (!worker->running)
        return;
    assert(!worker_is_busy(worker));
    uv_sem_post(&worker->started);
    uv_thread_join(&worker->thread);
    uv_sem_destroy(&worker->started);
    uv_sem_destroy(&worker->finished);
    worker->running = false;
}

void worker_run(struct worker *worker, worker_fn *work, worker_fn *done, void *context)
{
    assert(!worker_is_busy(worker));
    worker->work = work;
    worker->done = done;
    worker->context = context;
    uv_sem_post(&worker->started);
}

void worker_queue(struct worker *worker, struct chore *chore)
{
    STAILQ_INSERT_TAIL(&worker->chores, chore, link);
    start_chore(worker);
}

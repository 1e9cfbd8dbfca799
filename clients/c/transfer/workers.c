#include "clients/c/transfer/workers.h"

#include "clients/c/transfer/host_tier.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

enum {
    IDLE_CHECK_S = 1,
    MOST_WAITING = 1024,
    MOST_THREADS = 4 /* of finds, which may each wait for the store; the others have one */
};

struct worker {
    struct transfer_workers *workers;
    struct lane *lane;
    pthread_t thread;
    recurd_client *client;
};

struct lane {
    TAILQ_HEAD(, task) waiting;
    pthread_cond_t changed;
    int waiting_count;
    int idle_count;
    int thread_count;
    struct worker threads[MOST_THREADS];
};

struct transfer_workers {
    struct client_extension extension;
    atomic_int references;
    struct address address;
    struct credentials credentials;

    pthread_mutex_t lock; /* guards the rest */
    bool stopping;
    struct lane lanes[TASK_KINDS];
};

/* Only this thread uses its client, and it has the workers' lock before and after. */
static void idle(const struct worker *worker)
{
    pthread_mutex_t *lock = &worker->workers->lock;
    if (!worker->client->host_tier) {
        pthread_cond_wait(&worker->lane->changed, lock);
        return;
    }
    struct timespec until;
    clock_gettime(CLOCK_MONOTONIC, &until);
    until.tv_sec += IDLE_CHECK_S;
    if (pthread_cond_clockwait(&worker->lane->changed, lock, CLOCK_MONOTONIC, &until) == 0)
        return;
    pthread_mutex_unlock(lock);
    host_tier_drop_if_dead(worker->client);
    pthread_mutex_lock(lock);
}

/* NULL means that the thread is to end. */
static struct task *take_task(const struct worker *worker)
{
    struct transfer_workers *self = worker->workers;
    struct lane *lane = worker->lane;
    pthread_mutex_lock(&self->lock);
    lane->idle_count++;
    while (TAILQ_EMPTY(&lane->waiting) && !self->stopping)
        idle(worker);
    lane->idle_count--;
    struct task *task = TAILQ_FIRST(&lane->waiting);
    if (task) {
        TAILQ_REMOVE(&lane->waiting, task, link);
        lane->waiting_count--;
    }
    pthread_mutex_unlock(&self->lock);
    return task;
}

static void *work(void *argument)
{
    const struct worker *worker = argument;
    for (struct task *task; (task = take_task(worker));) {
        pthread_mutex_lock(&worker->client->lock);
        worker->client->timeout_ms = task->timeout_ms;
        task->run(task, worker->client);
        client_leave(worker->client, RECURD_OK, NULL);
    }
    recurd_close(worker->client);
    return NULL;
}

static void start_thread(struct transfer_workers *self, struct lane *lane)
{
    struct worker *worker = &lane->threads[lane->thread_count];
    *worker =
        (struct worker){self, lane, .client = client_create(&self->address, &self->credentials)};
    if (worker->client && pthread_create(&worker->thread, NULL, work, worker) == 0)
        lane->thread_count++;
    else
        recurd_close(worker->client);
}

recurd_status transfer_workers_submit(struct transfer_workers *workers, struct task *task,
                                      bool is_urgent, struct error *error)
{
    struct lane *lane = &workers->lanes[task->kind];
    recurd_status status = RECURD_OK;
    pthread_mutex_lock(&workers->lock);
    if (lane->waiting_count >= lane->idle_count &&
        lane->thread_count < (task->kind == TASK_FIND ? MOST_THREADS : 1))
        start_thread(workers, lane);
    if (lane->thread_count == 0) {
        status = error_set(error, RECURD_NO_MEMORY, "cannot start a thread for transfers");
    } else if (lane->waiting_count >= MOST_WAITING && !is_urgent) {
        status = error_set(error, RECURD_BUSY, "%d transfers of this kind are waiting already",
                           lane->waiting_count);
    } else {
        if (is_urgent)
            TAILQ_INSERT_HEAD(&lane->waiting, task, link);
        else
            TAILQ_INSERT_TAIL(&lane->waiting, task, link);
        lane->waiting_count++;
        pthread_cond_signal(&lane->changed);
    }
    pthread_mutex_unlock(&workers->lock);
    return status;
}

bool transfer_workers_withdraw(struct transfer_workers *workers, struct task *task)
{
    struct lane *lane = &workers->lanes[task->kind];
    pthread_mutex_lock(&workers->lock);
    const struct task *found = TAILQ_FIRST(&lane->waiting);
    while (found && found != task)
        found = TAILQ_NEXT(found, link);
    if (found) {
        TAILQ_REMOVE(&lane->waiting, task, link);
        lane->waiting_count--;
    }
    pthread_mutex_unlock(&workers->lock);
    return found != NULL;
}

void transfer_workers_drop(struct transfer_workers *workers)
{
    if (!workers || atomic_fetch_sub(&workers->references, 1) > 1)
        return;
    pthread_mutex_lock(&workers->lock);
    workers->stopping = true;
    pthread_mutex_unlock(&workers->lock);
    for (struct lane *lane = workers->lanes; lane < workers->lanes + TASK_KINDS; lane++) {
        pthread_cond_broadcast(&lane->changed);
        for (int i = 0; i < lane->thread_count; i++)
            pthread_join(lane->threads[i].thread, NULL);
        pthread_cond_destroy(&lane->changed);
    }
    pthread_mutex_destroy(&workers->lock);
    free(workers);
}

static void drop_with_client(struct client_extension *extension)
{
    transfer_workers_drop((struct transfer_workers *)extension);
}

static struct transfer_workers *create(const recurd_client *client)
{
    struct transfer_workers *self = calloc(1, sizeof *self);
    if (!self)
        return NULL;
    self->extension.destroy = drop_with_client;
    atomic_init(&self->references, 1);
    self->address = client->address;
    self->credentials = client->credentials;
    pthread_mutex_init(&self->lock, NULL);
    for (struct lane *lane = self->lanes; lane < self->lanes + TASK_KINDS; lane++) {
        TAILQ_INIT(&lane->waiting);
        pthread_cond_init(&lane->changed, NULL);
    }
    return self;
}

struct transfer_workers *transfer_workers_of(recurd_client *client)
{
    struct client_extension *known = atomic_load(&client->workers);
    if (!known) {
        struct transfer_workers *made = create(client);
        if (!made)
            return NULL;
        if (atomic_compare_exchange_strong(&client->workers, &known, &made->extension))
            known = &made->extension;
        else
            transfer_workers_drop(made);
    }
    struct transfer_workers *self = (struct transfer_workers *)known;
    atomic_fetch_add(&self->references, 1);
    return self;
}

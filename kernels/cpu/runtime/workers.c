/*
 * One lock guards the queues. A worker joins the first job of some queue, claims its items without
 * the lock until none is left, and leaves; the last to leave retires the job. With nothing to do it
 * lingers for a moment, since a decode loop's next step comes sooner than a sleeper wakes, and then
 * sleeps until it is signalled.
 */
#include "kernels/cpu/runtime/workers.h"

#include "kernels/cpu/host.h"
#include "kernels/cpu/runtime/denormals.h"
#include "protocol/base/clock.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>
#include <time.h>

enum {
    HAND_OFF_NS = 20000, /* the least work for which another thread is worth waking */
    LINGER_NS = 500000,
    HELD_POLL_NS = 50000,
    MAX_QUEUED_JOBS = 1 << 20
};

struct entry {
    STAILQ_ENTRY(entry) link;
    _Atomic int64_t next_item;
    int joined;
    int wanted;
    int64_t held_ns; /* when it was first found held; 0 before */
    max_align_t job[];
};

struct workers_queue {
    struct workers *workers;
    TAILQ_ENTRY(workers_queue) link;
    STAILQ_HEAD(, entry) entries;
    atomic_int length; /* falls only once a job's writes are done */
    void *scratch;     /* for jobs that the submitter runs */
    SLIST_ENTRY(workers_queue) spare_link;
};

struct worker {
    struct workers *workers;
    pthread_t thread;
    void *scratch;
};

struct workers {
    pthread_mutex_t lock;
    pthread_cond_t job_ready;
    pthread_cond_t queue_empty;
    TAILQ_HEAD(, workers_queue) queues; /* the one served longest ago comes first */
    SLIST_HEAD(, workers_queue) spares; /* empty ones that workers_run() lends */
    atomic_uint generation;             /* changes when a job reaches the front of its queue */
    int lingering;
    bool stopping;
    size_t scratch_bytes;
    int count;
    struct worker members[];
};

static const struct job *job_of(const struct entry *entry)
{
    return (const struct job *)entry->job;
}

static bool has_items(struct entry *entry)
{
    return atomic_load(&entry->next_item) < job_of(entry)->items;
}

/* How many more workers the queue's first job has a use for. */
static int vacancies(const struct workers_queue *queue)
{
    struct entry *entry = STAILQ_FIRST(&queue->entries);
    return entry && has_items(entry) ? entry->wanted - entry->joined : 0;
}

static struct workers_queue *find_work(struct workers *workers)
{
    struct workers_queue *queue;
    TAILQ_FOREACH (queue, &workers->queues, link) {
        if (vacancies(queue) > 0) {
            TAILQ_REMOVE(&workers->queues, queue, link);
            TAILQ_INSERT_TAIL(&workers->queues, queue, link);
            return queue;
        }
    }
    return NULL;
}

/* Each worker that joins wakes two more at most, so that no one thread pays for waking them all. */
static void recruit(struct workers *workers)
{
    int missing = -workers->lingering;
    const struct workers_queue *queue;
    TAILQ_FOREACH (queue, &workers->queues, link)
        missing += vacancies(queue);
    for (int i = 0; i < missing && i < 2; i++)
        pthread_cond_signal(&workers->job_ready);
}

static void retire(struct workers_queue *queue, struct entry *entry)
{
    STAILQ_REMOVE_HEAD(&queue->entries, link);
    free(entry);
    if (atomic_fetch_sub(&queue->length, 1) == 1)
        pthread_cond_broadcast(&queue->workers->queue_empty);
    else
        atomic_fetch_add(&queue->workers->generation, 1);
}

static bool is_held(const struct job *job)
{
    return job->is_held && job->is_held(job);
}

/* Nothing signals the end of a hold, which may come from another process, so it is polled. */
static void pause_while_held(struct entry *entry)
{
    const int64_t now_ns = clock_now_ns();
    if (!entry->held_ns)
        entry->held_ns = now_ns;
    if (now_ns - entry->held_ns < LINGER_NS)
        sched_yield();
    else
        nanosleep(&(struct timespec){.tv_nsec = HELD_POLL_NS}, NULL);
}

/* Called with the lock. It returns early when another queue may have work, so that none starves. */
static void serve(struct workers_queue *queue, void *scratch)
{
    struct workers *workers = queue->workers;
    struct entry *entry = STAILQ_FIRST(&queue->entries);
    const struct job *job = job_of(entry);
    const unsigned generation = atomic_load(&workers->generation);
    entry->joined++;
    recruit(workers);
    pthread_mutex_unlock(&workers->lock);
    do {
        if (is_held(job)) {
            pause_while_held(entry);
            break;
        }
        const int64_t item = atomic_fetch_add(&entry->next_item, 1);
        if (item >= job->items)
            break;
        job->run(job, item, scratch);
    } while (atomic_load(&workers->generation) == generation);
    pthread_mutex_lock(&workers->lock);
    if (--entry->joined == 0 && !has_items(entry))
        retire(queue, entry);
}

/* Called with the lock. Yielding leaves the processor to any thread that has a use for it. */
static void await_work(struct workers *workers)
{
    const unsigned generation = atomic_load(&workers->generation);
    const int64_t deadline_ns = clock_now_ns() + LINGER_NS;
    workers->lingering++;
    pthread_mutex_unlock(&workers->lock);
    while (atomic_load(&workers->generation) == generation && clock_now_ns() < deadline_ns)
        sched_yield();
    pthread_mutex_lock(&workers->lock);
    workers->lingering--;
    if (atomic_load(&workers->generation) == generation)
        pthread_cond_wait(&workers->job_ready, &workers->lock);
}

static void *work(void *argument)
{
    const struct worker *worker = argument;
    struct workers *workers = worker->workers;
    pthread_setname_np(pthread_self(), "recurd-cpu");
    denormals_flush();
    pthread_mutex_lock(&workers->lock);
    while (!workers->stopping) {
        struct workers_queue *queue = find_work(workers);
        if (queue)
            serve(queue, worker->scratch);
        else
            await_work(workers);
    }
    pthread_mutex_unlock(&workers->lock);
    return NULL;
}

/* Returns an errno value. Signals are left to the program's own threads. */
static int add_worker(struct workers *workers)
{
    struct worker *worker = &workers->members[workers->count];
    worker->workers = workers;
    int failure = posix_memalign(&worker->scratch, CACHE_LINE_BYTES, workers->scratch_bytes);
    if (failure)
        return failure;
    sigset_t all;
    sigset_t previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    failure = pthread_create(&worker->thread, NULL, work, worker);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    if (failure)
        free(worker->scratch);
    else
        workers->count++;
    return failure;
}

recurd_status workers_start(int threads, size_t scratch_bytes, struct workers **workers,
                            struct error *error)
{
    struct workers *self = calloc(1, sizeof *self + (size_t)threads * sizeof *self->members);
    if (!self)
        return error_set(error, RECURD_NO_MEMORY, "no memory for %d threads", threads);
    pthread_mutex_init(&self->lock, NULL);
    pthread_cond_init(&self->job_ready, NULL);
    pthread_cond_init(&self->queue_empty, NULL);
    TAILQ_INIT(&self->queues);
    self->scratch_bytes = scratch_bytes;
    for (int i = 0; i < threads; i++) {
        const int failure = add_worker(self);
        if (failure) {
            workers_stop(self);
            return error_set(error, RECURD_NO_MEMORY,
                             "cannot start thread %d of %d (%s): lower RECURD_CPU_THREADS", i + 1,
                             threads, strerror(failure));
        }
    }
    *workers = self;
    return RECURD_OK;
}

void workers_stop(struct workers *workers)
{
    while (!SLIST_EMPTY(&workers->spares)) {
        struct workers_queue *spare = SLIST_FIRST(&workers->spares);
        SLIST_REMOVE_HEAD(&workers->spares, spare_link);
        workers_queue_destroy(spare);
    }
    pthread_mutex_lock(&workers->lock);
    workers->stopping = true;
    atomic_fetch_add(&workers->generation, 1);
    pthread_cond_broadcast(&workers->job_ready);
    pthread_mutex_unlock(&workers->lock);
    for (int i = 0; i < workers->count; i++) {
        pthread_join(workers->members[i].thread, NULL);
        free(workers->members[i].scratch);
    }
    pthread_cond_destroy(&workers->queue_empty);
    pthread_cond_destroy(&workers->job_ready);
    pthread_mutex_destroy(&workers->lock);
    free(workers);
}

recurd_status workers_queue_create(struct workers *workers, struct workers_queue **queue,
                                   struct error *error)
{
    struct workers_queue *self = calloc(1, sizeof *self);
    if (!self || posix_memalign(&self->scratch, CACHE_LINE_BYTES, workers->scratch_bytes)) {
        free(self);
        return error_set(error, RECURD_NO_MEMORY, "no memory for a stream");
    }
    self->workers = workers;
    STAILQ_INIT(&self->entries);
    pthread_mutex_lock(&workers->lock);
    TAILQ_INSERT_HEAD(&workers->queues, self, link);
    pthread_mutex_unlock(&workers->lock);
    *queue = self;
    return RECURD_OK;
}

/* Called with the lock. */
static void drain(struct workers_queue *queue)
{
    while (!STAILQ_EMPTY(&queue->entries))
        pthread_cond_wait(&queue->workers->queue_empty, &queue->workers->lock);
}

void workers_queue_destroy(struct workers_queue *queue)
{
    struct workers *workers = queue->workers;
    pthread_mutex_lock(&workers->lock);
    drain(queue);
    TAILQ_REMOVE(&workers->queues, queue, link);
    pthread_mutex_unlock(&workers->lock);
    free(queue->scratch);
    free(queue);
}

static void run_here(const struct job *job, void *scratch)
{
    const uint64_t mode = denormals_flush();
    for (int64_t item = 0; item < job->items; item++)
        job->run(job, item, scratch);
    denormals_restore(mode);
}

static int threads_worth(const struct workers *workers, const struct job *job)
{
    int64_t threads = 1 + job->cost_ns / HAND_OFF_NS;
    if (threads > job->items)
        threads = job->items;
    return threads < workers->count ? (int)threads : workers->count;
}

recurd_status workers_submit(struct workers_queue *queue, const struct job *job,
                             struct error *error)
{
    struct workers *workers = queue->workers;
    const int length = atomic_load(&queue->length);
    if (length == 0 && job->cost_ns < HAND_OFF_NS && !is_held(job)) {
        run_here(job, queue->scratch);
        return RECURD_OK;
    }
    struct entry *entry = length < MAX_QUEUED_JOBS ? malloc(sizeof *entry + job->bytes) : NULL;
    if (!entry)
        return error_set(error, RECURD_NO_MEMORY, "no room in a stream that holds %d jobs", length);
    atomic_init(&entry->next_item, 0);
    entry->joined = 0;
    entry->held_ns = 0;
    entry->wanted = threads_worth(workers, job);
    memcpy(entry->job, job, job->bytes);

    pthread_mutex_lock(&workers->lock);
    STAILQ_INSERT_TAIL(&queue->entries, entry, link);
    if (atomic_fetch_add(&queue->length, 1) == 0) {
        atomic_fetch_add(&workers->generation, 1);
        recruit(workers);
    }
    pthread_mutex_unlock(&workers->lock);
    return RECURD_OK;
}

recurd_status workers_run(struct workers *workers, const struct job *job, struct error *error)
{
    pthread_mutex_lock(&workers->lock);
    struct workers_queue *queue = SLIST_FIRST(&workers->spares);
    if (queue)
        SLIST_REMOVE_HEAD(&workers->spares, spare_link);
    pthread_mutex_unlock(&workers->lock);
    if (!queue)
        workers_queue_create(workers, &queue, error);
    if (!queue)
        return error->status;

    const recurd_status status = workers_submit(queue, job, error);
    const int64_t deadline_ns = clock_now_ns() + LINGER_NS;
    while (atomic_load(&queue->length) > 0 && clock_now_ns() < deadline_ns)
        sched_yield();
    pthread_mutex_lock(&workers->lock);
    drain(queue);
    SLIST_INSERT_HEAD(&workers->spares, queue, spare_link);
    pthread_mutex_unlock(&workers->lock);
    return status;
}

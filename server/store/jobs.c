#include "server/store/jobs.h"

#include "server/observe/log.h"
#include "server/request/request.h"
#include "server/store/tier.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <xxhash.h>

enum {
    DEADLINE_CHECK_MS = 20
};

static const int32_t lane_widths[STORE_LANE_COUNT] = {STORE_THREADS - 2 * STORE_TRANSFERS,
                                                      STORE_TRANSFERS, STORE_TRANSFERS};

static struct store_jobs *jobs_of(const struct store_job *job)
{
    return &job->services->store->jobs;
}

static void set_doubt(const struct store_job *job, const struct error *cause)
{
    struct store_jobs *jobs = jobs_of(job);
    if (cause && !jobs->is_doubted)
        log_line(LOG_LEVEL_WARNING, "the store is in doubt: %s", cause->message);
    else if (!cause && jobs->is_doubted)
        log_line(LOG_LEVEL_INFO, "the store answers again");
    jobs->is_doubted = cause != NULL;
    /* S3 authorises and throttles writes apart from reads, which may go on working. */
    const struct s3_counts counts = s3_count(job->store->s3);
    jobs->reads_doubted = cause && (counts.reads_fail || (job->worker && !counts.writes_fail));
    jobs->has_news = true;
}

static void let_go(struct store_job *job, const struct error *failure)
{
    struct request *request = job->request;
    job->request = NULL;
    if (request)
        job->let_go(request, job->is_optional ? NULL : failure);
}

/* Letting a request go may add jobs, but ends none. */
static void check_deadlines(uv_timer_t *timer)
{
    struct store_jobs *jobs = timer->data;
    struct error late;
    error_set(&late, RECURD_STORAGE, "the store did not answer in time; the daemon goes on trying");
    struct store_job *job;
    TAILQ_FOREACH (job, &jobs->all, link) {
        if (!job->request || uv_now(timer->loop) < job->deadline_ms)
            continue;
        if (job->worker && job->step->lane == STORE_ASKING)
            set_doubt(job, &late);
        let_go(job, &late);
    }
    if (jobs->count == 0)
        uv_timer_stop(timer);
}

void store_jobs_init(struct store_jobs *jobs, struct services *services)
{
    TAILQ_INIT(&jobs->all);
    uv_timer_init(services->loop, &jobs->deadlines);
    jobs->deadlines.data = jobs;
}

void store_jobs_destroy(struct store_jobs *jobs)
{
    for (int i = 0; i < STORE_THREADS; i++)
        worker_stop(&jobs->workers[i]);
}

static void work(void *context)
{
    struct store_job *job = context;
    job->error.status = job->step->work(job);
}

static void follow(struct store_job *job)
{
    const struct store_step *step = job->step;
    job->step = NULL;
    step->after(job);
}

static void on_worked(void *context)
{
    struct store_job *job = context;
    struct store_jobs *jobs = jobs_of(job);
    job->worker = NULL;
    jobs->running[job->step->lane]--;
    set_doubt(job, job->error.status == RECURD_STORAGE ? &job->error : NULL);
    follow(job);
}

/* Threads are started as they are needed. The lanes leave one free. */
static void start(struct store_jobs *jobs, struct store_job *job)
{
    struct worker *worker = jobs->workers;
    while (worker_is_busy(worker))
        worker++;
    job->error.status = job->step->before ? job->step->before(job) : RECURD_OK;
    if (job->error.status ||
        (!worker->running && worker_start(worker, job->services->loop, &job->error))) {
        follow(job);
        return;
    }
    job->worker = worker;
    jobs->running[job->step->lane]++;
    worker_run(worker, work, on_worked, job);
}

/* A step that is skipped may end its own job, but no other. */
bool store_jobs_pump(struct store_jobs *jobs)
{
    bool moved = false;
    if (!jobs->has_news)
        return false;
    jobs->has_news = false;
    for (struct store_job *next, *job = TAILQ_FIRST(&jobs->all); job; job = next) {
        next = TAILQ_NEXT(job, link);
        if (!job->step || job->worker || job->blockers > 0)
            continue;
        if (job->is_optional && jobs->reads_doubted) {
            store_job_end(job);
            moved = true;
        } else if (jobs->running[job->step->lane] < lane_widths[job->step->lane]) {
            start(jobs, job);
            moved = true;
        }
    }
    return moved;
}

struct store_job *store_job_create(struct services *services, const char *tenant,
                                   struct model *model, const char *id, struct error *error)
{
    struct store_jobs *jobs = &services->store->jobs;
    struct store_job *job = jobs->count < STORE_MAX_JOBS ? calloc(1, sizeof *job) : NULL;
    if (!job) {
        error_set(error, RECURD_BUSY, "%d requests already wait for the store", jobs->count);
        return NULL;
    }
    job->services = services;
    job->store = &services->store->store;
    job->file = -1;
    snprintf(job->name, sizeof job->name, "%s/%s", tenant, id ? id : "");
    job->id = job->name + strlen(tenant) + 1;
    snprintf(job->tenant, sizeof job->tenant, "%s", tenant);
    if (model) {
        job->model = model_retain(model);
        job->stored_model = (struct store_model){model->name, model->revision};
    }
    TAILQ_INSERT_TAIL(&jobs->all, job, link);
    jobs->count++;
    return job;
}

static bool is_rival(const struct store_job *job, const struct store_job *other)
{
    return *job->lock && job->lock_hash == other->lock_hash && strcmp(job->lock, other->lock) == 0;
}

static void leave_queue(struct store_job *job)
{
    struct store_jobs *jobs = jobs_of(job);
    for (struct store_job *later = job; *job->lock && (later = TAILQ_NEXT(later, link));)
        later->blockers -= is_rival(job, later);
    TAILQ_REMOVE(&jobs->all, job, link);
    jobs->has_news = true;
}

void store_job_lock(struct store_job *job, const char *name)
{
    struct store_jobs *jobs = jobs_of(job);
    leave_queue(job);
    snprintf(job->lock, sizeof job->lock, "%s", name);
    job->lock_hash = XXH3_64bits(job->lock, strlen(job->lock));
    job->blockers = 0;
    const struct store_job *earlier;
    TAILQ_FOREACH (earlier, &jobs->all, link)
        job->blockers += is_rival(job, earlier);
    TAILQ_INSERT_TAIL(&jobs->all, job, link);
}

void store_job_serve(struct store_job *job, struct request *request, store_let_go_fn *release)
{
    job->request = request;
    job->let_go = release;
    store_job_allow(job, job->services->options->store_timeout_ms);
}

void store_job_resume(struct request *request, const struct error *failure)
{
    if (failure)
        request->error = *failure;
    request_resume(request);
}

void store_job_allow(struct store_job *job, int64_t duration_ms)
{
    uv_timer_t *timer = &jobs_of(job)->deadlines;
    job->deadline_ms = uv_now(timer->loop) + (uint64_t)duration_ms;
    if (!uv_is_active((uv_handle_t *)timer))
        uv_timer_start(timer, check_deadlines, DEADLINE_CHECK_MS, DEADLINE_CHECK_MS);
}

void store_job_make_optional(struct store_job *job)
{
    job->is_optional = true;
    store_job_allow(job, job->services->options->store_check_ms);
}

void store_job_run(struct store_job *job, const struct store_step *step)
{
    job->step = step;
    jobs_of(job)->has_news = true;
}

struct sequence *store_job_find(const struct store_job *job)
{
    struct sequence *sequence = NULL;
    struct error absent;
    return cache_find(job->services->cache, job->tenant, job->id, &sequence, &absent) ? NULL
                                                                                      : sequence;
}

struct store_prefix store_job_prefix(const struct store_job *job)
{
    return (struct store_prefix){job->tenant, job->stored_model, job->prompt->salt,
                                 job->prompt->ids, job->prompt->count};
}

/* The request goes first, so that it is accepted before the lock passes on. */
void store_job_end(struct store_job *job)
{
    struct cache *cache = job->services->cache;
    let_go(job, job->error.status ? &job->error : NULL);
    leave_queue(job);
    jobs_of(job)->count--;
    if (job->file >= 0)
        close(job->file);
    if (job->disk_file)
        state_dir_discard(&cache->state_dir, job->disk_file, FILE_GONE);
    checkpoint_release(cache, job->checkpoint);
    prompt_release(job->prompt);
    if (job->model)
        model_release(job->model);
    free(job);
}

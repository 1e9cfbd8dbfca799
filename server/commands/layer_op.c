#include "server/commands/layer_op.h"

#include "cache/engine/residency.h"
#include "server/request/request.h"

#include <inttypes.h>
#include <stdlib.h>

recurd_status jobs_init(struct jobs *jobs, uv_loop_t *loop, struct device *device,
                        struct cache *cache, struct error *error)
{
    *jobs = (struct jobs){.cache = cache};
    TAILQ_INIT(&jobs->waiting);
    if (transfer_init(&jobs->transfer, device, &cache->pool, error))
        return error->status;
    return worker_start(&jobs->worker, loop, error);
}

void jobs_destroy(struct jobs *jobs)
{
    worker_stop(&jobs->worker);
    transfer_destroy(&jobs->transfer);
}

static int32_t ticket_count(const struct sequence *sequence, int32_t layer)
{
    if (!sequence)
        return 0;
    return layer == JOB_EVERY_LAYER ? sequence->model->layer_count : 1;
}

static int32_t ticket_layer(const struct job *job, int32_t ticket)
{
    return job->layer == JOB_EVERY_LAYER ? ticket : job->layer;
}

struct job *jobs_add(struct jobs *jobs, struct request *request, struct sequence *sequence,
                     int32_t layer)
{
    const int32_t tickets = ticket_count(sequence, layer);
    struct job *job = calloc(1, sizeof *job + (size_t)tickets * sizeof job->tickets[0]);
    if (!job) {
        error_set(&request->error, RECURD_NO_MEMORY, "no memory to queue the request");
        return NULL;
    }
    job->request = request;
    job->sequence = sequence;
    job->layer = layer;
    for (int32_t i = 0; i < tickets; i++)
        job->tickets[i] = sequence_take_ticket(sequence, ticket_layer(job, i));
    TAILQ_INSERT_TAIL(&jobs->waiting, job, link);
    return job;
}

bool jobs_add_chore(struct jobs *jobs, job_work_fn *work, void *subject)
{
    struct job *job = calloc(1, sizeof *job);
    if (!job)
        return false;
    job->work = work;
    job->subject = subject;
    TAILQ_INSERT_TAIL(&jobs->waiting, job, link);
    return true;
}

static void finish_repeat(struct job *job)
{
    request_answer_again(job->request, job->awaited);
    receipt_release(job->awaited);
}

recurd_status jobs_add_repeat(struct jobs *jobs, struct request *request, struct receipt *receipt,
                              const struct sequence *sequence, int32_t layer)
{
    struct job *job = jobs_add(jobs, request, NULL, layer);
    if (!job)
        return request->error.status;
    job->awaited = receipt_retain(receipt);
    job->finish = finish_repeat;
    error_set(&request->error, RECURD_ALREADY_APPLIED,
              "the request was applied already, and its reply is no longer kept; layer %d of "
              "sequence \"%.128s\" is at position %" PRId64,
              layer, sequence->id, sequence->layers[layer].promised.position);
    return RECURD_OK;
}

static bool is_ready(const struct job *job)
{
    for (int32_t i = ticket_count(job->sequence, job->layer) - 1; i >= 0; i--)
        if (!sequence_is_serving(job->sequence, ticket_layer(job, i), job->tickets[i]))
            return false;
    return !job->awaited || job->awaited->answered;
}

static bool awaits_slot(struct jobs *jobs, struct job *job)
{
    recurd_status status = RECURD_OK;
    const int32_t layers = job->needs_slot ? ticket_count(job->sequence, job->layer) : 0;
    for (int32_t i = 0; i < layers && status == RECURD_OK; i++)
        status =
            residence_ready(jobs->cache, job->sequence, ticket_layer(job, i), &job->request->error);
    job->halted = status != RECURD_OK && status != CACHE_WAIT;
    return status == CACHE_WAIT;
}

static void finish(struct jobs *jobs, struct job *job)
{
    const int32_t tickets = ticket_count(job->sequence, job->layer);
    if (job->finish)
        job->finish(job);
    for (int32_t i = 0; i < tickets; i++)
        cache_return_ticket(jobs->cache, job->sequence, ticket_layer(job, i));
    free(job);
}

static void work(void *context)
{
    struct jobs *jobs = context;
    struct job *job = jobs->working;
    const recurd_status status = job->work(job, &jobs->transfer);
    if (job->request)
        job->request->error.status = status;
}

static void on_worked(void *context)
{
    struct jobs *jobs = context;
    finish(jobs, jobs->working);
}

bool jobs_pump(struct jobs *jobs)
{
    bool finished = false;
    for (struct job *job = TAILQ_FIRST(&jobs->waiting), *next; job; job = next) {
        next = TAILQ_NEXT(job, link);
        if ((job->work && worker_is_busy(&jobs->worker)) || !is_ready(job) ||
            awaits_slot(jobs, job))
            continue;
        TAILQ_REMOVE(&jobs->waiting, job, link);
        if (job->work && !job->halted) {
            jobs->working = job;
            worker_run(&jobs->worker, work, on_worked, jobs);
        } else {
            finish(jobs, job);
            finished = true;
        }
    }
    return finished;
}

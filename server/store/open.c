/*
 * What the store is asked before a sequence is opened. Taking one over has this order:
 *
 *   look    whose is it?
 *   remove  an older copy here, for good, since it would otherwise count as the owner's
 *   take    the conditional write, and the download
 *   adopt   the file becomes the sequence's save
 */
#include "server/request/request.h"
#include "server/store/arrival.h"
#include "server/store/tier.h"

#include <string.h>

static recurd_status take(struct store_job *job)
{
    if (arrival_create_file(job))
        return job->error.status;
    return store_take(job->store, job->name, &job->stored_model, job->file, &job->error);
}

static void after_take(struct store_job *job)
{
    if (job->error.status != RECURD_NOT_FOUND) {
        arrival_import(job);
        return;
    }
    job->error.status = RECURD_OK; /* it was deleted meanwhile */
    store_job_end(job);
}

static void after_look(struct store_job *job);
static const struct store_step looking = {STORE_ASKING, arrival_before_look, arrival_look,
                                          after_look};

static void on_removed(void *context, const struct cache_result *result)
{
    struct store_job *job = context;
    if (!result->failure) {
        store_job_run(job, &looking);
        return;
    }
    job->error = *result->failure;
    arrival_end(job);
}

static bool is_outdated(const struct store_job *job)
{
    return job->standing == STORE_FOREIGN || job->standing == STORE_DELETED;
}

static void after_look(struct store_job *job)
{
    static const struct store_step taking = {STORE_FETCHING, arrival_reserve_file, take,
                                             after_take};
    struct sequence *sequence = store_job_find(job);
    const bool goes_on = !job->error.status && job->request &&
                         (sequence ? is_outdated(job) : job->standing != STORE_ABSENT);
    if (goes_on && !sequence)
        store_job_run(job, &taking);
    else if (!goes_on || cache_remove(job->services->cache, sequence,
                                      &(struct cache_args){on_removed, job}, &job->error))
        arrival_end(job);
}

static recurd_status check(struct store_job *job)
{
    return store_look(job->store, job->name, NULL, &job->standing, &job->error);
}

/* If another request has begun to replace the copy here, this one must not create a new one. */
static void resume_if_here(struct request *request, const struct error *failure)
{
    const char *id = ((const struct open_request *)request->body)->id;
    if (!arrival_find_sequence(request, id))
        error_set(&request->error, RECURD_BUSY, "sequence \"%.128s\" is moving; try again", id);
    store_job_resume(request, failure);
}

/* The check takes no lock, so that it does not wait for the sequence's own upload. */
static void after_check(struct store_job *job)
{
    if (!job->request || (store_job_find(job) && (job->error.status || !is_outdated(job)))) {
        store_job_end(job);
        return;
    }
    job->is_optional = false;
    store_job_serve(job, job->request, store_job_resume);
    store_job_lock(job, job->name);
    store_job_run(job, &looking);
}

bool store_before_open(struct request *request)
{
    static const struct store_step checking = {STORE_ASKING, arrival_check_wanted, check,
                                               after_check};
    const struct open_request *open = request->body;
    struct model *model = arrival_find_model(request, open->model, open->revision);
    if (!model || !arrival_is_id(open->id))
        return false;
    if (open->mode && strcmp(open->mode, "new") == 0)
        return store_before_creation(request, open->id);
    const struct sequence *here = arrival_find_sequence(request, open->id);
    if (here && here->model != model)
        return false;
    struct store_job *job = arrival_start(request, model, open->id);
    if (!job)
        return false;
    if (here) {
        job->let_go = resume_if_here;
        store_job_make_optional(job);
    } else {
        store_job_lock(job, job->name);
    }
    store_job_run(job, here ? &checking : &looking);
    return true;
}

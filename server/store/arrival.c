#include "server/store/arrival.h"

#include "server/io/tiers.h"
#include "server/observe/log.h"
#include "server/request/request.h"
#include "server/store/tier.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>

struct model *arrival_find_model(const struct request *request, const char *name,
                                 const char *revision)
{
    struct model *model = NULL;
    struct error unknown;
    return !request->services->store->is_open ||
                   cache_find_model(request->services->cache, request->tenant, name, &model,
                                    &unknown) ||
                   model_check_revision(model, revision, &unknown)
               ? NULL
               : model;
}

struct sequence *arrival_find_sequence(const struct request *request, const char *id)
{
    struct sequence *sequence = NULL;
    struct error absent;
    cache_find(request->services->cache, request->tenant, id, &sequence, &absent);
    return sequence;
}

bool arrival_is_id(const char *id)
{
    return id && *id && strlen(id) <= LIMIT_ID_BYTES;
}

struct store_job *arrival_start(struct request *request, struct model *model, const char *id)
{
    struct store_job *job =
        store_job_create(request->services, request->tenant, model, id, &request->error);
    if (job)
        store_job_serve(job, request, store_job_resume);
    return job;
}

recurd_status arrival_check_wanted(struct store_job *job)
{
    return job->request ? RECURD_OK : error_set(&job->error, RECURD_TIMEOUT, "nobody waits");
}

recurd_status arrival_reserve_file(struct store_job *job)
{
    struct services *services = job->services;
    if (arrival_check_wanted(job) || import_file_reserve(services->cache, job->model, !job->prompt,
                                                         &job->disk_file, &job->error))
        return job->error.status;
    job->file_name = state_dir_file_name(job->disk_file->number, FILE_SCRATCH);
    return RECURD_OK;
}

recurd_status arrival_create_file(struct store_job *job)
{
    job->file = openat(job->services->tiers->dir.folder, job->file_name.text,
                       O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    return state_dir_failure(job->file < 0 ? errno : 0, "create", job->file_name.text, &job->error);
}

void arrival_end(struct store_job *job)
{
    if (job->prompt && job->error.status && job->error.status != RECURD_TIMEOUT)
        log_line(LOG_LEVEL_WARNING, "a published prefix is not used: %s", job->error.message);
    else if (job->error.status)
        error_wrap(&job->error, "cannot open sequence \"%.128s\" from the store", job->id);
    store_job_end(job);
}

static void on_imported(void *context, const struct cache_result *result)
{
    struct store_job *job = context;
    struct store_tier *tier = job->services->store;
    if (result->failure)
        job->error = *result->failure;
    else if (job->prompt)
        tier->prefix_hits++;
    else
        tier->takeovers++;
    if (!result->failure && job->request)
        job->request->found_in_store = true;
    arrival_end(job);
}

void arrival_import(struct store_job *job)
{
    const struct cache_args args = {on_imported, job};
    if (job->error.status ||
        cache_import_file(job->services->cache, job->model, job->prompt ? NULL : job->id,
                          job->disk_file, &args, &job->error))
        arrival_end(job);
    else
        job->disk_file = NULL;
}

recurd_status arrival_before_look(struct store_job *job)
{
    job->is_here = store_job_find(job) != NULL;
    return arrival_check_wanted(job);
}

/* What is noted about an id that is not here is of a copy that has gone. */
recurd_status arrival_look(struct store_job *job)
{
    if (!job->is_here)
        notes_forget(&job->store->notes, job->name);
    return store_look(job->store, job->name, job->model && !job->prompt ? &job->stored_model : NULL,
                      &job->standing, &job->error);
}

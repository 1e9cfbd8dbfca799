/* A sequence leaves the store before it leaves the cache, so a failure deletes nothing here. */
#include "server/request/request.h"
#include "server/store/tier.h"

#include <string.h>

static recurd_status before_removal(struct store_job *job)
{
    const struct sequence *sequence = store_job_find(job);
    job->is_here = sequence != NULL;
    if (!job->request)
        return error_set(&job->error, RECURD_TIMEOUT, "nobody waits");
    return sequence && (sequence_check_epoch(sequence, job->epoch, &job->error) ||
                        sequence_check_unleased(sequence, &job->error))
               ? job->error.status
               : RECURD_OK;
}

static recurd_status remove_objects(struct store_job *job)
{
    const recurd_status status = store_remove(job->store, job->name, job->is_here, &job->error);
    if (status && status != RECURD_NOT_FOUND)
        error_wrap(&job->error, "cannot delete sequence \"%.128s\" from the store", job->id);
    return status;
}

static void after_removal(struct store_job *job)
{
    if (job->request)
        job->request->found_in_store = job->error.status == RECURD_OK;
    if (job->error.status == RECURD_NOT_FOUND)
        job->error.status = RECURD_OK;
    store_job_end(job);
}

bool store_before_delete(struct request *request)
{
    static const struct store_step removing = {STORE_ASKING, before_removal, remove_objects,
                                               after_removal};
    const struct delete_request *body = request->body;
    if (!request->services->store->is_open || !body->id || strlen(body->id) > LIMIT_ID_BYTES)
        return false;
    struct store_job *job =
        store_job_create(request->services, request->tenant, NULL, body->id, &request->error);
    if (job) {
        job->epoch = body->epoch;
        store_job_serve(job, request, store_job_resume);
        store_job_lock(job, job->name);
        store_job_run(job, &removing);

        /* One that has never been in the store does not depend on it. */
        const struct sequence *here = store_job_find(job);
        if (here && job->blockers == 0 && !here->owed_to_store &&
            !notes_know(&job->store->notes, job->name))
            store_job_make_optional(job);
    }
    return job != NULL;
}

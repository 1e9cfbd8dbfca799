/* open and delete. */
#include "server/request.h"
#include "server/server.h"
#include "server/survey.h"

#include <string.h>

static recurd_status prepare_slot(struct job *job, struct transfer *transfer)
{
    return transfer_prepare(transfer, job->sequence, &job->request->error);
}

static void finish_open(struct job *job)
{
    struct request *request = job->request;
    struct sequence *sequence = job->sequence;
    const bool created = job->work == prepare_slot;
    if (created)
        sequence->prepared = request->error.status == RECURD_OK;
    if (!sequence->prepared) {
        if (!created)
            error_set(&request->error, RECURD_FULL, "there was no memory for its slot");
        error_wrap(&request->error, "cannot create sequence \"%.128s\"", sequence->id);
        cache_delete(&request->server->cache, sequence);
        request_refuse(request);
        return;
    }

    const struct open_reply reply = {sequence->epoch, created, survey_standings(job)};
    request_conclude(request, &reply);
}

/* Leaves `*sequence` NULL if it is to be created. */
static recurd_status find_to_open(const struct cache *cache, const struct open_request *open,
                                  const struct model *model, struct sequence **sequence,
                                  struct error *error)
{
    const char *mode = open->mode ? open->mode : "any";
    const bool existing = strcmp(mode, "existing") == 0;
    const bool fresh = strcmp(mode, "new") == 0;
    if (!existing && !fresh && strcmp(mode, "any") != 0)
        return error_set(error, RECURD_INVALID, "the mode \"%.64s\" is not any, existing or new",
                         mode);
    if (model_check_revision(model, open->revision, error))
        return error->status;

    struct error absent;
    if (cache_find(cache, open->id, sequence, existing ? error : &absent))
        return existing ? RECURD_NOT_FOUND : RECURD_OK;
    if (fresh)
        return error_set(error, RECURD_CONFLICT, "sequence \"%.128s\" exists already", open->id);
    if ((*sequence)->model != model)
        return error_set(error, RECURD_CONFLICT,
                         "sequence \"%.128s\" belongs to model \"%.128s\", not \"%.128s\"",
                         open->id, (*sequence)->model->name, model->name);
    return RECURD_OK;
}

static recurd_status accept_open(struct request *request)
{
    const struct open_request *open = request->body;
    struct cache *cache = &request->server->cache;
    struct error *error = &request->error;
    struct model *model = NULL;
    struct sequence *sequence = NULL;
    if (cache_find_model(cache, open->model, &model, error) ||
        find_to_open(cache, open, model, &sequence, error))
        return error->status;

    const bool create = !sequence;
    if (create && cache_create(cache, model, open->id, &sequence, error))
        return error_wrap(error, "cannot create sequence \"%.128s\"", open->id);
    struct job *job = survey_add(request, sequence, finish_open);
    if (!job) {
        if (create)
            cache_delete(cache, sequence);
        return error->status;
    }
    if (create)
        job->work = prepare_slot;
    return RECURD_OK;
}

static void finish_delete(struct job *job)
{
    request_answer(job->request, NULL);
}

/* The reply waits for earlier work on the sequence, so that its slot is free for the next open. */
static recurd_status accept_delete(struct request *request)
{
    const struct delete_request *target = request->body;
    struct server *server = request->server;
    struct sequence *sequence = NULL;
    if (cache_find(&server->cache, target->id, &sequence, &request->error) ||
        sequence_check_epoch(sequence, target->epoch, &request->error) ||
        sequence_check_unleased(sequence, &request->error))
        return request->error.status;
    struct job *job = jobs_add(&server->jobs, request, sequence, JOB_EVERY_LAYER);
    if (!job)
        return request->error.status;
    job->finish = finish_delete;
    cache_delete(&server->cache, sequence);
    return RECURD_OK;
}

const struct handler handle_open = {.accept = accept_open};
const struct handler handle_delete = {.accept = accept_delete};

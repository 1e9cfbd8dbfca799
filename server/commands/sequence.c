/*
 * open and delete. Each first consults the store, if there is one, and answers after the work that
 * was accepted for the sequence before. A sequence whose creation fails is deleted again.
 */
#include "server/commands/cache_request.h"
#include "server/commands/sequence_status.h"
#include "server/request/temporaries.h"

#include <string.h>

/* A halt fails an open only if it came from the sequence's creation, or the check of its file. */
static void finish_open(struct request *request)
{
    const struct sequence_status *self = request->state;
    struct sequence *sequence = request->task.sequence;
    if (sequence->deleted || cache_needs_opening(sequence))
        sequence_check_halt(sequence, &request->error);
    const char *tier = self->created || self->tier == TIER_NONE ? NULL : tier_name(self->tier);
    const struct open_reply reply = {sequence->epoch, self->created,
                                     sequence_status_standings(request),
                                     request->found_in_store ? "store" : tier};
    sequence_touch(request->services->cache, sequence);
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
    struct error absent;
    if (cache_find(cache, model->tenant, open->id, sequence, existing ? error : &absent))
        return existing ? RECURD_NOT_FOUND : RECURD_OK;
    if (fresh)
        return error_set(error, RECURD_CONFLICT, "sequence \"%.128s\" exists already", open->id);
    return sequence_check_model(*sequence, model, error);
}

static recurd_status accept_open(struct request *request)
{
    const struct open_request *open = request->body;
    struct cache *cache = request->services->cache;
    struct error *error = &request->error;
    struct model *model = NULL;
    struct sequence *sequence = NULL;
    if (cache_request_find_model(request, open->model, open->revision, &model) ||
        find_to_open(cache, open, model, &sequence, error))
        return error->status;

    const bool create = !sequence;
    if ((create && cache_create(cache, model, open->id, &sequence, error)) ||
        ((create || cache_needs_opening(sequence)) &&
         cache_open(cache, sequence, create, NULL, error)))
        return error->status;
    if (sequence_status_add(request, sequence, false, finish_open)) {
        if (create)
            cache_delete(cache, sequence);
        return error->status;
    }
    if (create && open->temporary)
        temporaries_add(request, sequence);
    ((struct sequence_status *)request->state)->created = create;
    return RECURD_OK;
}

/* The reply waits for earlier work on the sequence, so that its room is free for the next open. */
static recurd_status accept_delete(struct request *request)
{
    const struct delete_request *target = request->body;
    const struct cache_args args = {cache_request_answer, request};
    struct cache *cache = request->services->cache;
    struct error *error = &request->error;
    struct sequence *sequence = NULL;
    if (cache_request_find(request, target->id, target->epoch, &sequence) == RECURD_OK) {
        if (cache_remove(cache, sequence, &args, error))
            return error->status;
        cache_remove_overtaken(cache, request->tenant, target->id, NULL, error);
        return RECURD_OK;
    }
    if (error->status != RECURD_NOT_FOUND)
        return error->status;
    const bool waits = cache_remove_overtaken(cache, request->tenant, target->id, &args, error);
    if (!waits && (error->status != RECURD_NOT_FOUND || !request->found_in_store))
        return error->status;
    error->status = RECURD_OK;
    return waits ? RECURD_OK : request_answer(request, NULL);
}

static bool fetch_for_open(struct request *request)
{
    const struct open_request *open = request->body;
    const bool fresh = open->mode && strcmp(open->mode, "new") == 0;
    struct store_query query = {fresh ? STORE_FOR_NEW : STORE_FOR_OPEN, open->id};
    return !cache_request_find_model(request, open->model, open->revision, &query.model) &&
           cache_request_consult_store(request, query, NULL);
}

static bool fetch_for_delete(struct request *request)
{
    const struct delete_request *target = request->body;
    return cache_request_consult_store(
        request, (struct store_query){STORE_FOR_DELETE, target->id, NULL, target->epoch}, NULL);
}

const struct handler handle_open = {.fetch = fetch_for_open, .accept = accept_open};
const struct handler handle_delete = {.fetch = fetch_for_delete, .accept = accept_delete};

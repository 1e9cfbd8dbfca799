/*
 * lease and end_lease. Each runs in the sequence's turn, and may be sent again after a time-out, to
 * the same effect. A lease is not granted if earlier work poisons the sequence, or the caller goes.
 */
#include "cache/cache.h"
#include "server/commands/sequence_status.h"
#include "server/net/tethers.h"
#include "server/request/request.h"

static struct lease_reply describe(const struct request *request)
{
    const struct slot *slot = &request->task.sequence->slot;
    return (struct lease_reply){slot->index, (int64_t)slot->extent.offset,
                                (int64_t)slot->extent.bytes, sequence_status_standings(request)};
}

static void finish_unchanged(struct request *request)
{
    const struct lease_reply reply = describe(request);
    request_conclude(request, &reply);
}

static bool is_held_by(const struct sequence *sequence, uint64_t holder)
{
    return sequence->lease.phase == LEASE_HELD && sequence->lease.holder == holder;
}

/* Finds a sequence that is free, or that this caller holds. */
static recurd_status find_target(struct request *request, struct sequence **sequence)
{
    const struct lease_request *target = request->body;
    struct error *error = &request->error;
    if (cache_find(request->services->cache, request->tenant, target->id, sequence, error) ||
        !tethers_find(request->services->tethers, target->tether, error) ||
        sequence_check_epoch(*sequence, target->epoch, error))
        return error->status;
    if (target->instance != 0 && target->instance != (*sequence)->model->instance)
        return error_set(error, RECURD_CONFLICT,
                         "sequence \"%.128s\" belongs to model \"%.128s\", which is not the one "
                         "that was attached",
                         target->id, (*sequence)->model->name);
    return is_held_by(*sequence, target->tether) ? RECURD_OK
                                                 : sequence_check_unleased(*sequence, error);
}

/* The work that came before may have poisoned the sequence, and the caller may have gone. */
static recurd_status check_grant(const struct request *request, struct error *error)
{
    const struct sequence *sequence = request->task.sequence;
    if (request->task.halted ||
        !tethers_find(request->services->tethers, sequence->lease.holder, error))
        return error->status;
    return sequence_check_sound(sequence, error);
}

static void finish_grant(struct request *request)
{
    if (check_grant(request, &request->error))
        lease_cancel(request->services->cache, request->task.sequence);
    else
        lease_grant(request->services->cache, request->task.sequence);
    finish_unchanged(request);
}

static recurd_status check_free(struct request *request, const struct sequence *sequence)
{
    if (sequence->drafted_layers > 0)
        return error_set(&request->error, RECURD_NOT_WHOLE,
                         "sequence \"%.128s\" has a draft pending; commit it first", sequence->id);
    for (int32_t layer = 0; layer < sequence->model->layer_count; layer++)
        if (sequence_check_position(sequence, layer, 0, &request->error))
            return request->error.status;
    return cache_check_fixing(request->services->cache, sequence, &request->error);
}

static recurd_status accept_lease(struct request *request)
{
    const struct lease_request *target = request->body;
    struct sequence *sequence = NULL;
    if (find_target(request, &sequence))
        return request->error.status;
    const bool again = is_held_by(sequence, target->tether);
    if (!again && check_free(request, sequence))
        return request->error.status;
    if (sequence_status_add(request, sequence, !again, again ? finish_unchanged : finish_grant))
        return request->error.status;
    if (!again)
        lease_ask(request->services->cache, sequence, target->tether);
    return RECURD_OK;
}

/* The lease ends whatever the reply's status. */
static void finish_return(struct request *request)
{
    const struct sequence_status *status = request->state;
    lease_end(request->services->cache, request->task.sequence, status->progress);
    if (request->error.status == RECURD_OK)
        sequence_check_sound(request->task.sequence, &request->error);
    const struct lease_reply reply = describe(request);
    request_answer(request, &reply);
}

static recurd_status accept_end_lease(struct request *request)
{
    const struct lease_request *target = request->body;
    struct sequence *sequence = NULL;
    if (find_target(request, &sequence))
        return request->error.status;
    const bool held = is_held_by(sequence, target->tether);
    if (sequence_status_add(request, sequence, false, held ? finish_return : finish_unchanged))
        return request->error.status;
    if (held)
        lease_return(sequence);
    return RECURD_OK;
}

const struct handler handle_lease = {.accept = accept_lease};
const struct handler handle_end_lease = {.accept = accept_end_lease};

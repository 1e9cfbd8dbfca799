/*
 * get_state and set_state. Their work runs on the worker while the job holds the layer's ticket, so
 * it may read that layer's position and whether it is poisoned.
 */
#include "cache/engine/residency.h"
#include "protocol/base/size.h"
#include "server/commands/cache_request.h"
#include "server/server.h"

#include <math.h>
#include <string.h>

static recurd_status find_layer(struct request *request, const char *id, uint64_t epoch,
                                int32_t layer, struct sequence **sequence)
{
    if (orders_find(request, id, epoch, sequence) ||
        budget_check_reach(&request->server->cache, *sequence, &request->error) ||
        model_check_layer((*sequence)->model, layer, &request->error))
        return request->error.status;
    return RECURD_OK;
}

/* It has been checked by the time that a job asks. */
static struct layer_part part_of(const struct job *job, const char *name, bool v_first)
{
    struct layer_part part;
    struct error none;
    command_layer_part(&job->sequence->model->layers[job->layer].shape, name, v_first, &part,
                       &none);
    return part;
}

static struct get_state_reply describe_state(const struct job *job)
{
    const struct get_state_request *get = job->request->body;
    return (struct get_state_reply){part_of(job, get->part, get->state_v_first).shape,
                                    job->position, job->sequence->layers[job->layer].changes};
}

static recurd_status read_state(struct job *job, struct transfer *transfer)
{
    struct request *request = job->request;
    const struct get_state_request *get = request->body;
    const struct sequence *sequence = job->sequence;
    if (sequence->layers[job->layer].fault == RECURD_LOST)
        return sequence_check_layer_sound(sequence, job->layer, &request->error);
    if (sequence->layers[job->layer].fault)
        return error_set(&request->error, RECURD_POISONED,
                         "layer %d of sequence \"%.128s\" is poisoned, and has no state to give",
                         job->layer, sequence->id);

    const struct get_state_reply reply = describe_state(job);
    void *state = NULL;
    if (request_make_reply(request, &reply, sizeof job->position, &state))
        return request->error.status;
    const struct layer_part part = part_of(job, get->part, get->state_v_first);
    return transfer_read(transfer, sequence, job->layer, &part, state, &job->position,
                         &request->error);
}

static void finish_get(struct job *job)
{
    const struct get_state_reply reply = describe_state(job);
    if (job->request->error.status == RECURD_POISONED)
        sequence_set_fault(job->sequence, job->layer, RECURD_POISONED);
    cache_touch(&job->request->server->cache, job->sequence);
    request_conclude(job->request, &reply);
}

static recurd_status accept_get(struct request *request)
{
    const struct get_state_request *get = request->body;
    struct sequence *sequence = NULL;
    struct layer_part part;
    if (find_layer(request, get->id, get->epoch, get->layer, &sequence) ||
        sequence_check_unleased(sequence, &request->error) ||
        command_layer_part(&sequence->model->layers[get->layer].shape, get->part,
                           get->state_v_first, &part, &request->error))
        return request->error.status;
    const struct tensor state = part.shape;
    const size_t max_bytes = (size_t)request->server->options.max_message_bytes;
    if (tensor_bytes(&state) > max_bytes)
        return error_set(&request->error, RECURD_TOO_LARGE,
                         "the state takes %s, but a message at most %s; raise --max-message-size",
                         size_text(tensor_bytes(&state)).text, size_text(max_bytes).text);

    struct job *job = jobs_add(&request->server->jobs, request, sequence, get->layer);
    if (!job)
        return request->error.status;
    job->needs_slot = true;
    job->work = read_state;
    job->finish = finish_get;
    return RECURD_OK;
}

/* The largest finite fp32 values round to bf16's infinity. */
static bool fits_bf16(const struct tensor *state)
{
    for (size_t i = 0; state->dtype == RECURD_F32 && i < tensor_elements(state); i++) {
        float value;
        memcpy(&value, (const char *)state->data + i * sizeof value, sizeof value);
        if (fabsf(value) >= 0x1.ffp127F)
            return false;
    }
    return true;
}

/* Leaves that answer as the request's state, since the layer's type is not known here. */
static recurd_status prepare_set(struct request *request)
{
    const struct set_state_request *set = request->body;
    bool *fits = request_allocate(request, sizeof *fits);
    if (!fits)
        return request->error.status;
    if (set->part && strcmp(set->part, "spare") == 0)
        return RECURD_OK;
    *fits = fits_bf16(&set->state);
    return tensor_check_finite(&set->state, set->part ? set->part : "state", &request->error);
}

static recurd_status write_state(struct job *job, struct transfer *transfer)
{
    const struct set_state_request *set = job->request->body;
    job->position =
        set->position.present ? set->position.value : job->sequence->layers[job->layer].position;
    const struct layer_part part = part_of(job, set->part, set->state_v_first);
    return transfer_write(transfer, job->sequence, job->layer, &part, &set->state, job->position,
                          &job->request->error);
}

static void finish_set(struct job *job)
{
    const struct set_state_request *set = job->request->body;
    struct sequence_layer *layer = &job->sequence->layers[job->layer];
    const bool failed = job->request->error.status != RECURD_OK;
    layer->changes++;
    if (!failed)
        layer->position = job->position;
    if (!job->halted) {
        if (failed || part_of(job, set->part, set->state_v_first).is_state)
            sequence_set_fault(job->sequence, job->layer, failed ? RECURD_POISONED : RECURD_OK);
        residence_note_set(&job->request->server->cache, job->sequence);
    }
    const struct standing reply = {NULL, layer->position, layer->changes};
    request_answer(job->request, &reply);
}

static recurd_status check_state(const struct request *request, const struct model *model,
                                 struct error *error)
{
    const struct set_state_request *set = request->body;
    const struct op_shape *shape = &model->layers[set->layer].shape;
    struct layer_part part;
    if (command_layer_part(shape, set->part, set->state_v_first, &part, error))
        return error->status;
    if (!tensor_same_shape(&set->state, &part.shape))
        return error_set(error, RECURD_INVALID,
                         "the %s has the shape %s, but layer %d of model \"%.128s\" has %s%s",
                         set->part ? set->part : "state", tensor_shape_text(&set->state).text,
                         set->layer, model->name, tensor_shape_text(&part.shape).text,
                         !part.is_state ? ""
                         : part.v_first ? " as [value_heads, V, K]"
                                        : " as [value_heads, K, V]");
    if (!part.is_state && set->position.present)
        return error_set(error, RECURD_INVALID, "a position goes with a state, not a %s",
                         set->part);
    if (part.is_spare && set->state.dtype != RECURD_F32)
        return error_set(error, RECURD_INVALID, "spare bytes travel as the bits of fp32");
    if (part.is_state && shape->state_type == RECURD_BF16 && !*(const bool *)request->state)
        return error_set(error, RECURD_NON_FINITE, "the state holds a value too large for bf16");
    if (set->position.value > INT64_MAX / 2)
        return error_set(error, RECURD_INVALID, "the position must be less than 2^62");
    return RECURD_OK;
}

static recurd_status accept_set(struct request *request)
{
    const struct set_state_request *set = request->body;
    const struct claim *claim = &set->sequence;
    struct jobs *jobs = &request->server->jobs;
    struct sequence *sequence = NULL;
    if (!claim->id)
        return error_set(&request->error, RECURD_INVALID, "set_state: sequence: id is missing");
    if (find_layer(request, claim->id, claim->epoch, set->layer, &sequence))
        return request->error.status;

    struct receipt *first = sequence_find_receipt(sequence, set->layer, claim, request->digest);
    if (first)
        return jobs_add_repeat(jobs, request, first, sequence, set->layer);
    if (check_state(request, sequence->model, &request->error) ||
        sequence_check_claim(sequence, set->layer, claim, &request->error) ||
        request_issue_receipt(request))
        return request->error.status;
    struct job *job = jobs_add(jobs, request, sequence, set->layer);
    if (!job)
        return request->error.status;
    job->needs_slot = true;
    job->work = write_state;
    job->finish = finish_set;

    const int64_t position = set->position.present ? set->position.value
                                                   : sequence->layers[set->layer].promised.position;
    sequence_promise(sequence, set->layer, position, claim->tag);
    sequence_set_draft(&request->server->cache, sequence, set->layer, (struct state_draft){0});
    sequence_keep_receipt(sequence, set->layer, claim->changes.value, request->receipt);
    return RECURD_OK;
}

const struct handler handle_get_state = {.accept = accept_get};
const struct handler handle_set_state = {
    .prepare = prepare_set, .accept = accept_set, .changes_state = true};

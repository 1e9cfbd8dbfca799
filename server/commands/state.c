/*
 * get_state and set_state. Each waits for its layer's turn and the sequence's slot, and then copies
 * on a thread, where it may read that layer's position and fault. A write that fails half-way
 * poisons the layer; one that never gets the slot is withdrawn.
 */
#include "cache/cache.h"
#include "protocol/base/size.h"
#include "server/commands/cache_request.h"
#include "server/request/work.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static recurd_status find_layer(struct request *request, const char *id, uint64_t epoch,
                                int32_t layer, struct sequence **sequence)
{
    if (cache_request_find(request, id, epoch, sequence) ||
        model_check_layer((*sequence)->model, layer, &request->error))
        return request->error.status;
    return RECURD_OK;
}

/* The request's state. */
struct copying {
    struct layer_part part;
    bool fits_bf16; /* of a set_state; found out off the loop, where the layer's type is unknown */
    int64_t position; /* that was read, or is written */
    struct change change;
};

static struct get_state_reply describe_state(const struct request *request)
{
    const struct copying *self = request->state;
    return (struct get_state_reply){self->part.shape, self->position,
                                    request->task.sequence->layers[request->task.layer].changes};
}

static recurd_status read_state(struct request *request)
{
    struct copying *self = request->state;
    const struct sequence *sequence = request->task.sequence;
    if (sequence->layers[request->task.layer].fault == RECURD_LOST)
        return sequence_check_layer_sound(sequence, request->task.layer, &request->error);
    if (sequence->layers[request->task.layer].fault)
        return error_set(&request->error, RECURD_POISONED,
                         "layer %d of sequence \"%.128s\" is poisoned, and has no state to give",
                         request->task.layer, sequence->id);

    const struct get_state_reply reply = describe_state(request);
    void *state = NULL;
    if (request_make_reply(request, &reply, sizeof self->position, &state))
        return request->error.status;
    return transfer_read(work_transfer(request), sequence, request->task.layer, &self->part, state,
                         &self->position, &request->error);
}

static void finish_get(struct request *request)
{
    const struct get_state_reply reply = describe_state(request);
    if (request->error.status == RECURD_POISONED)
        sequence_set_fault(request->task.sequence, request->task.layer, RECURD_POISONED);
    sequence_touch(request->services->cache, request->task.sequence);
    request_conclude(request, &reply);
}

static recurd_status accept_get(struct request *request)
{
    const struct get_state_request *get = request->body;
    struct sequence *sequence = NULL;
    struct copying *self = request_allocate(request, sizeof *self);
    if (!self || find_layer(request, get->id, get->epoch, get->layer, &sequence) ||
        cache_check_reach(request->services->cache, sequence, &request->error) ||
        sequence_check_unleased(sequence, &request->error) ||
        command_layer_part(&sequence->model->layers[get->layer].shape, get->part,
                           get->state_v_first, &self->part, &request->error))
        return request->error.status;
    const struct tensor state = self->part.shape;
    const size_t max_bytes = (size_t)request->services->options->max_message_bytes;
    if (tensor_bytes(&state) > max_bytes)
        return error_set(&request->error, RECURD_TOO_LARGE,
                         "the state takes %s, but a message at most %s; raise --max-message-size",
                         size_text(tensor_bytes(&state)).text, size_text(max_bytes).text);

    return work_in_turn(request, (struct cache_task){sequence, get->layer, .needs_slot = true},
                        read_state, finish_get);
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

static recurd_status prepare_set(struct request *request)
{
    const struct set_state_request *set = request->body;
    struct copying *self = request_allocate(request, sizeof *self);
    if (!self)
        return request->error.status;
    if (set->part && strcmp(set->part, "spare") == 0)
        return RECURD_OK;
    self->fits_bf16 = fits_bf16(&set->state);
    return tensor_check_finite(&set->state, set->part ? set->part : "state", &request->error);
}

static void release_set(struct request *request)
{
    free((void *)((struct copying *)request->state)->change.draft.data);
}

static recurd_status write_state(struct request *request)
{
    const struct set_state_request *set = request->body;
    struct copying *self = request->state;
    self->position = set->position.present
                         ? set->position.value
                         : request->task.sequence->layers[request->task.layer].position;
    return transfer_write(work_transfer(request), request->task.sequence, request->task.layer,
                          &self->part, &set->state, self->position, &request->error);
}

static void finish_set(struct request *request)
{
    const struct sequence_layer *layer = &request->task.sequence->layers[request->task.layer];
    struct cache *cache = request->services->cache;
    struct copying *self = request->state;
    const bool failed = request->error.status != RECURD_OK;
    if (request->task.halted) {
        sequence_withdraw_change(cache, request->task.sequence, request->task.layer, &self->change);
        request_answer(request, NULL);
        return;
    }
    sequence_count_change(request->task.sequence, request->task.layer);
    if (failed || self->part.is_state)
        sequence_set_fault(request->task.sequence, request->task.layer,
                           failed ? RECURD_POISONED : RECURD_OK);
    cache_note_set(cache, request->task.sequence, request->task.layer,
                   failed ? layer->position : self->position);
    const struct standing reply = {NULL, layer->position, layer->changes};
    request_answer(request, &reply);
}

static recurd_status check_state(const struct request *request, const struct model *model,
                                 struct error *error)
{
    const struct set_state_request *set = request->body;
    const struct op_shape *shape = &model->layers[set->layer].shape;
    struct copying *self = request->state;
    if (command_layer_part(shape, set->part, set->state_v_first, &self->part, error))
        return error->status;
    const struct layer_part part = self->part;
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
    if (part.is_state && shape->state_type == RECURD_BF16 && !self->fits_bf16)
        return error_set(error, RECURD_NON_FINITE, "the state holds a value too large for bf16");
    if (set->position.value >= SEQUENCE_POSITION_LIMIT)
        return error_set(error, RECURD_INVALID, "the position must be less than 2^62");
    return RECURD_OK;
}

static recurd_status accept_set(struct request *request)
{
    const struct set_state_request *set = request->body;
    const struct claim *claim = &set->sequence;
    struct sequence *sequence = NULL;
    if (find_layer(request, claim->id, claim->epoch, set->layer, &sequence))
        return request->error.status;

    struct receipt *first = sequence_find_receipt(sequence, set->layer, claim, request->digest);
    if (first)
        return work_repeat(request, first, sequence, set->layer);
    if (cache_check_reach(request->services->cache, sequence, &request->error) ||
        check_state(request, sequence->model, &request->error) ||
        sequence_check_claim(sequence, set->layer, claim, &request->error) ||
        request_issue_receipt(request) ||
        work_in_turn(request, (struct cache_task){sequence, set->layer, .needs_slot = true},
                     write_state, finish_set))
        return request->error.status;

    const int64_t position = set->position.present ? set->position.value
                                                   : sequence->layers[set->layer].promised.position;
    struct change *change = &((struct copying *)request->state)->change;
    change->before = sequence_promise(sequence, set->layer, position, claim->tag);
    sequence_swap_draft(request->services->cache, sequence, set->layer, change);
    sequence_keep_receipt(sequence, set->layer, claim->changes.value, request->receipt);
    return RECURD_OK;
}

const struct handler handle_get_state = {.accept = accept_get};
const struct handler handle_set_state = {
    .prepare = prepare_set, .accept = accept_set, .release = release_set, .changes_state = true};

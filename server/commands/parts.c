/*
 * layout, get_part and put_part: a held checkpoint's slot and pages, in a shared buffer or as a
 * payload. The cache's threads move the bytes, unless the caller borrows them. A part that the
 * checkpoint does not have, or that does not fit its buffer or its payload, is refused.
 */
#include "protocol/base/size.h"
#include "server/commands/cache_request.h"
#include "server/request/holds.h"
#include "server/request/parcels.h"

#include <inttypes.h>
#include <stdlib.h>

static recurd_status accept_layout(struct request *request)
{
    struct model *model = NULL;
    if (cache_request_find_model(request, ((const struct model_request *)request->body)->model,
                                 NULL, &model))
        return request->error.status;
    const size_t count = (size_t)model->layer_count;
    struct layer_offsets *layers = request_array(request, count, sizeof *layers);
    if (!layers)
        return request->error.status;
    for (size_t i = 0; i < count; i++) {
        const struct op_layout block = op_layout(&model->layers[i].shape);
        const size_t start = model->layers[i].state_offset;
        layers[i] = (struct layer_offsets){(int64_t)start, (int64_t)(start + block.window.offset),
                                           (int64_t)(start + block.spare.offset)};
    }
    return request_answer(
        request, &(struct layout_reply){(int64_t)model->slot_bytes, {layers, count, NULL}});
}

struct moving {
    struct cache_part part;
    size_t bytes;
};

static recurd_status check_part(struct request *request)
{
    const struct part_request *body = request->body;
    struct moving *self = request_allocate(request, sizeof *self);
    if (!self)
        return request->error.status;
    self->part = (struct cache_part){body->state, (size_t)body->first, (size_t)body->count};
    if ((body->payload.data.length > 0 || body->payload.parcel) &&
        (body->place.buffer || request->command != COMMAND_PUT_PART))
        return error_set(&request->error, RECURD_INVALID,
                         "only a put_part without a place has a payload");
    return input_fence_expect(&request->fence, body->tether, &body->ready, &request->error);
}

static recurd_status locate(struct request *request)
{
    const struct part_request *body = request->body;
    const size_t offset = (size_t)body->place.offset;
    struct moving *self = request->state;
    request->buffer = cache_request_take_buffer(request, body->tether, body->place.buffer);
    if (!request->buffer)
        return request->error.status;
    const struct buffer_memory *memory = &request->buffer->memory;
    if (offset > memory->bytes || self->bytes > memory->bytes - offset)
        return error_set(&request->error, RECURD_INVALID,
                         "the part's %zu bytes at offset %zu do not fit buffer %" PRId64
                         ", which has %zu",
                         self->bytes, offset, body->place.buffer, memory->bytes);
    self->part.data = memory->data + offset;
    return RECURD_OK;
}

static recurd_status allocate_payload(struct request *request)
{
    struct moving *self = request->state;
    const size_t most = (size_t)request->services->options->host_buffer_bytes;
    if (self->bytes > LIMIT_PIECE_BYTES && self->bytes > most)
        return error_set(&request->error, RECURD_TOO_LARGE,
                         "the part has %s, but --host-buffer-memory is %s; ask for fewer pages",
                         size_text(self->bytes).text, size_text(most).text);
    self->part.data = request->payload = malloc(self->bytes + 1);
    return self->part.data ? RECURD_OK
                           : error_set(&request->error, RECURD_NO_MEMORY, "no memory for the part");
}

static void on_got(void *context, const struct cache_result *result)
{
    struct request *request = cache_request_note(context, result);
    struct moving *self = request->state;
    struct part_reply reply = {.payload.bytes = (int64_t)self->bytes};
    if (!result->failure && !request->buffer) {
        request->payload = NULL;
        parcels_give(request, self->part.data, self->bytes, &reply.payload);
    }
    request_conclude(request, &reply);
}

/* Returns whether it has answered. */
static bool lend(struct request *request, struct hold *hold, const struct snapshot *state)
{
    const struct moving *self = request->state;
    const size_t count = self->part.state + self->part.count;
    struct extent *extents = request_array(request, count, sizeof *extents);
    struct loan *loans = request_array(request, count, sizeof *loans);
    if (!extents || !loans ||
        !cache_lend_part(request->services->cache, hold, state, &self->part, extents))
        return false;
    for (size_t i = 0; i < count; i++)
        loans[i] = (struct loan){(int64_t)extents[i].offset, (int64_t)extents[i].bytes};
    request_answer(request, &(struct part_reply){{.bytes = (int64_t)self->bytes}, {loans, count}});
    return true;
}

static recurd_status accept_get_part(struct request *request)
{
    const struct part_request *body = request->body;
    struct moving *self = request->state;
    struct error *error = &request->error;
    struct hold *hold = holds_find(request, body->hold, false);
    if (!hold)
        return error->status;
    if ((size_t)body->rank >= hold->count)
        return error_set(error, RECURD_INVALID, "rank %d was asked for, but the hold has %zu",
                         body->rank, hold->count);
    struct snapshot *state = hold->held[body->rank];
    if (cache_measure_part(state->model, &state->paging, (size_t)state->positions[0], &self->part,
                           &self->bytes, error) ||
        (body->place.buffer ? locate(request) : allocate_payload(request)))
        return error->status;
    if (body->borrow && request->buffer && lend(request, hold, state))
        return RECURD_OK;
    if (error->status)
        return error->status;
    return cache_get_part(request->services->cache, state, &self->part,
                          &(struct cache_args){on_got, request, .hold = hold}, error);
}

static recurd_status take_payload(struct request *request)
{
    const struct part_request *body = request->body;
    struct moving *self = request->state;
    size_t bytes = 0;
    if (parcels_take(request, &body->payload, &request->payload, &bytes))
        return request->error.status;
    self->part.data = request->payload;
    if (bytes != self->bytes)
        return error_set(&request->error, RECURD_INVALID,
                         "the part takes %zu bytes, but the payload has %zu", self->bytes, bytes);
    return RECURD_OK;
}

static recurd_status accept_put_part(struct request *request)
{
    const struct part_request *body = request->body;
    struct moving *self = request->state;
    struct error *error = &request->error;
    struct hold *hold = holds_find(request, body->hold, true);
    if (!hold ||
        cache_measure_part(hold->model, &hold->paging, hold->tokens->count, &self->part,
                           &self->bytes, error) ||
        (body->place.buffer ? locate(request) : take_payload(request)))
        return error->status;
    return cache_put_part(request->services->cache, &self->part,
                          &(struct cache_args){cache_request_answer, request, .hold = hold}, error);
}

const struct handler handle_layout = {.accept = accept_layout};
const struct handler handle_get_part = {.check = check_part, .accept = accept_get_part};
const struct handler handle_put_part = {.check = check_part, .accept = accept_put_part};

#include "clients/c/transfer/selection.h"

#include "protocol/base/size.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum {
    ENTERED = 1, /* the bits of `use` */
    CLOSED = 2,
    SNAPSHOT_ALIGNMENT = 16,
    POLL_NS = 50000 /* the caller's stream may take a whole prefill, which is too long to spin */
};

static int64_t least(int64_t a, int64_t b)
{
    return a < b ? a : b;
}

static recurd_status read_slots(struct selection *self, const recurd_selection *given,
                                const recurd_model *model, struct error *error)
{
    const recurd_tensor_set *tensors = self->tensors;
    const size_t layers = tensors->layer_count;
    if (layers != model->layer_count ||
        memcmp(tensors->shapes, model->layers, layers * sizeof *tensors->shapes) != 0)
        return error_set(error, RECURD_INVALID,
                         "the tensors were described for other layers than those of model \"%s\"",
                         model->name);
    const size_t count = given->slots ? given->slot_count : 0;
    if (count > 1 && count != layers)
        return error_set(error, RECURD_INVALID,
                         "there are %zu slots, but must be one, or one for each of %zu layers",
                         count, layers);
    self->pieces = calloc(layers * PIECE_KINDS, sizeof *self->pieces);
    if (!self->pieces)
        return error_set(error, RECURD_NO_MEMORY, "no memory for a transfer");
    for (size_t i = 0; i < layers * PIECE_KINDS; i++) {
        const struct pool_view *pool = &tensors->pieces[i];
        const int32_t slot = count ? given->slots[i / PIECE_KINDS % count] : 0;
        if (pool->count == 0)
            continue;
        if (slot < 0 || slot >= pool->count)
            return error_set(error, RECURD_INVALID,
                             "there is no slot %d: the tensors of layer %zu have %" PRId64, slot,
                             i / PIECE_KINDS, pool->count);
        self->pieces[i] = pool->first;
        self->pieces[i].strided += slot * pool->stride;
    }
    return RECURD_OK;
}

static int64_t block_of(const struct selection *self, size_t tensor, int64_t index)
{
    return self->blocks
               ? self->blocks[tensor % self->block_lists * self->block_count + (size_t)index]
               : index;
}

static recurd_status copy_blocks(struct selection *self, const recurd_selection *given,
                                 int64_t needed, struct error *error)
{
    self->block_lists = given->block_lists ? given->block_lists : 1;
    self->block_count = (size_t)needed;
    if (self->block_lists > 1 && self->block_lists != self->tensors->page_count)
        return error_set(error, RECURD_INVALID,
                         "there are %zu lists of blocks, but must be one, or one for each of %zu "
                         "page tensors",
                         self->block_lists, self->tensors->page_count);
    if (given->block_count < self->block_count)
        return error_set(error, RECURD_INVALID,
                         "%" PRId64 " tokens take %" PRId64 " blocks of %d, but %zu are given",
                         self->end, needed, self->tensors->block_tokens, given->block_count);
    self->blocks = calloc(self->block_lists * self->block_count, sizeof *self->blocks);
    if (!self->blocks)
        return error_set(error, RECURD_NO_MEMORY, "no memory for a transfer");
    for (size_t list = 0; list < self->block_lists; list++)
        memcpy(self->blocks + list * self->block_count, given->blocks + list * given->block_count,
               self->block_count * sizeof *self->blocks);
    return RECURD_OK;
}

static recurd_status read_blocks(struct selection *self, const recurd_selection *given,
                                 struct error *error)
{
    const recurd_tensor_set *tensors = self->tensors;
    const int64_t needed = (self->end + tensors->block_tokens - 1) / tensors->block_tokens;
    if (given->blocks && copy_blocks(self, given, needed, error))
        return error->status;
    for (size_t tensor = 0; tensor < tensors->page_count; tensor++) {
        for (int64_t index = self->start / tensors->block_tokens; index < needed; index++) {
            const int64_t block = block_of(self, tensor, index);
            if (block < 0 || block >= tensors->pages[tensor].count)
                return error_set(error, RECURD_INVALID,
                                 "there is no block %" PRId64 " for token %" PRId64
                                 ": page tensor %zu has %" PRId64,
                                 block, index * tensors->block_tokens, tensor,
                                 tensors->pages[tensor].count);
        }
    }
    return RECURD_OK;
}

/* The snapshot keeps the caller's order and types, so that the caller's stream does the least. */
static recurd_status take_snapshot(struct selection *self, struct device_stream *stream, char *room,
                                   struct error *error)
{
    if (self->direction != STRIDED_GATHER || (uintptr_t)room % SNAPSHOT_ALIGNMENT ||
        !device_locate(stream->device, room).reachable)
        return error_set(error, RECURD_INVALID,
                         "a snapshot serves only a put, and must be aligned to %d bytes on %s",
                         SNAPSHOT_ALIGNMENT, device_describe(stream->device)->id);
    struct strided_batch batch = {.direction = STRIDED_GATHER};
    for (size_t i = 0; i < self->tensors->layer_count * PIECE_KINDS; i++) {
        struct strided_copy *piece = &self->pieces[i];
        const size_t bytes = strided_dense_bytes(piece);
        if (bytes == 0)
            continue;
        piece->dense = room;
        if (strided_add(stream, &batch, *piece, error))
            return error->status;
        piece->strided = room;
        int64_t stride = (int64_t)strided_dense_element_bytes(piece);
        for (int axis = STRIDED_RANK - 1; axis >= 0; stride *= piece->shape[axis--])
            piece->strides[axis] = stride;
        room += size_round_up(bytes, SNAPSHOT_ALIGNMENT);
    }
    return strided_flush(stream, &batch, error);
}

static recurd_status follow_stream(struct selection *self, const recurd_selection *given,
                                   struct error *error)
{
    struct device_stream stream;
    if (device_stream_borrow(self->tensors->device, given->stream, &stream, error))
        return error->status;
    if (device_stream_is_recording(&stream))
        return error_set(error, RECURD_INVALID, "a transfer cannot be captured in a graph");
    if ((given->snapshot && take_snapshot(self, &stream, given->snapshot, error)) ||
        device_event_create(stream.device, &self->ready, error))
        return error->status;
    return device_event_record(self->ready, &stream, error);
}

recurd_status selection_read(struct selection *selection, const recurd_selection *given,
                             const recurd_model *model, enum strided_direction direction,
                             int64_t position, struct error *error)
{
    recurd_selection own;
    *selection = (struct selection){.direction = direction, .position = position};
    if (sized_read(&own, sizeof own, given, "recurd_selection", error))
        return error->status;
    if (!own.tensors)
        return error_set(error, RECURD_INVALID, "the selection has no tensor set");
    atomic_fetch_add(&own.tensors->references, 1);
    selection->tensors = own.tensors;
    selection->start = own.start;
    selection->end = own.end ? own.end : position;
    if (position == 0)
        return error_set(error, RECURD_INVALID, "pages and whole checkpoints need their tokens");
    if (own.start < 0 || own.start > selection->end || selection->end > position)
        return error_set(error, RECURD_INVALID,
                         "tokens %" PRId64 " to %" PRId64
                         " are not among the checkpoint's %" PRId64,
                         own.start, selection->end, position);
    if (direction == STRIDED_GATHER && selection->end - own.start != position)
        return error_set(error, RECURD_INVALID, "a checkpoint is stored whole, with no range");
    if ((own.tensors->layer_count > 0 && read_slots(selection, &own, model, error)) ||
        (own.tensors->page_count > 0 && own.start < selection->end &&
         read_blocks(selection, &own, error)))
        return error->status;
    return follow_stream(selection, &own, error);
}

void selection_free(struct selection *selection)
{
    device_event_destroy(selection->ready);
    recurd_tensor_set_release(selection->tensors);
    free(selection->pieces);
    free(selection->blocks);
}

recurd_status selection_enter(struct selection *selection, struct error *error)
{
    while (selection->ready && !(atomic_load(&selection->use) & CLOSED)) {
        bool reached = false;
        if (device_event_poll(selection->ready, &reached, error))
            return error->status;
        if (reached) {
            device_event_destroy(selection->ready);
            selection->ready = NULL;
        } else {
            nanosleep(&(struct timespec){.tv_nsec = POLL_NS}, NULL);
        }
    }
    unsigned use = 0;
    if (atomic_compare_exchange_strong(&selection->use, &use, ENTERED) || use == ENTERED)
        return RECURD_OK;
    return error_set(error, RECURD_CANCELLED, "the transfer was cancelled");
}

void selection_leave(struct selection *selection)
{
    atomic_fetch_and(&selection->use, ~(unsigned)ENTERED);
}

void selection_close(struct selection *selection)
{
    atomic_fetch_or(&selection->use, CLOSED);
}

bool selection_is_over(const struct selection *selection)
{
    return atomic_load(&selection->use) == CLOSED;
}

/* The piece as a slot holds it: a state as [K, V] in the layer's type, and a window in fp32. */
static struct strided_copy as_in_slot(const struct selection *self, size_t layer,
                                      enum layer_piece kind)
{
    const struct strided_copy *given = &self->pieces[layer * PIECE_KINDS + kind];
    struct strided_copy copy = *given;
    copy.dense_type = kind == PIECE_STATE ? self->tensors->shapes[layer].state_type : RECURD_F32;
    if (kind == PIECE_STATE && self->tensors->state_v_first) {
        for (int axis = 1; axis <= 2; axis++) {
            copy.shape[axis] = given->shape[3 - axis];
            copy.strides[axis] = given->strides[3 - axis];
        }
    }
    return copy;
}

recurd_status selection_queue_state(const struct selection *selection, struct device_stream *stream,
                                    const struct layout_reply *layout, char *dense,
                                    struct error *error)
{
    struct strided_batch batch = {.direction = selection->direction};
    const struct layer_offsets *layers = layout->layers.items;
    if (layout->layers.count != selection->tensors->layer_count)
        return error_set(error, RECURD_CONFLICT,
                         "the model has been defined anew, with other layers");
    for (size_t layer = 0; layer < layout->layers.count; layer++) {
        const int64_t offsets[PIECE_KINDS] = {
            layers[layer].state_offset, layers[layer].window_offset, layers[layer].spare_offset};
        for (enum layer_piece kind = 0; kind < PIECE_KINDS; kind++) {
            struct strided_copy copy = as_in_slot(selection, layer, kind);
            const int64_t bytes = (int64_t)strided_dense_bytes(&copy);
            if (bytes == 0)
                continue;
            if (offsets[kind] > layout->bytes - bytes)
                return error_set(error, RECURD_CONFLICT,
                                 "the model has been defined anew, with smaller layers");
            copy.dense = dense + offsets[kind];
            if (strided_add(stream, &batch, copy, error))
                return error->status;
        }
    }
    return strided_flush(stream, &batch, error);
}

/* Adds one tensor's selected rows among the tokens [from, to), a copy for each block. */
static recurd_status add_rows(const struct selection *self, struct device_stream *stream,
                              struct strided_batch *batch, size_t tensor, int64_t from, int64_t to,
                              char **dense, struct error *error)
{
    const struct pool_view *pool = &self->tensors->pages[tensor];
    const int64_t block_tokens = self->tensors->block_tokens;
    const int64_t row_bytes = tensor_set_row_bytes(pool);
    const int64_t end = least(to, self->end);
    for (int64_t token = from > self->start ? from : self->start; token < end;) {
        struct strided_copy copy = pool->first;
        const int64_t row = token % block_tokens;
        copy.strided +=
            block_of(self, tensor, token / block_tokens) * pool->stride + row * copy.strides[0];
        copy.dense = *dense + (token - from) * row_bytes;
        copy.shape[0] = (int32_t)least(end - token, block_tokens - row);
        token += copy.shape[0];
        if (strided_add(stream, batch, copy, error))
            return error->status;
    }
    *dense += (to - from) * row_bytes;
    return RECURD_OK;
}

recurd_status selection_queue_pages(const struct selection *selection, struct device_stream *stream,
                                    int64_t first, int64_t count, char *dense, struct error *error)
{
    struct strided_batch batch = {.direction = selection->direction};
    const int64_t page_tokens = selection->tensors->paging.page_tokens;
    for (int64_t page = first; page < first + count; page++) {
        const int64_t to = least((page + 1) * page_tokens, selection->position);
        for (size_t tensor = 0; tensor < selection->tensors->page_count; tensor++)
            if (add_rows(selection, stream, &batch, tensor, page * page_tokens, to, &dense, error))
                return error->status;
    }
    return strided_flush(stream, &batch, error);
}

#include "clients/c/transfer/tensor_set.h"

#include "clients/c/kernels/devices.h"
#include "protocol/base/dtype.h"
#include "protocol/base/limits.h"
#include "protocol/base/size.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum {
    WIDEST_ELEMENT_BYTES = 16,
    MOST_PAGE_TENSORS = 4 * LIMIT_LAYERS,
    MOST_PAGE_BYTES = 1 << 30
};

static const char *const piece_names[PIECE_KINDS] = {"state", "window", "spare"};

static recurd_status check_element(const recurd_view *view, bool converts, struct error *error)
{
    const int32_t bytes = view->element_bytes;
    if (converts && (unsigned)view->dtype > RECURD_BF16)
        return error_set(error, RECURD_INVALID, "its type must be fp32, fp16 or bf16");
    if (!converts && (bytes < 1 || bytes > WIDEST_ELEMENT_BYTES || (bytes & (bytes - 1))))
        return error_set(error, RECURD_INVALID,
                         "its elements have %d bytes, but must have 1, 2, 4, 8 or 16", bytes);
    return RECURD_OK;
}

/* Axes that the view lacks are added at the end, with length 1. */
static recurd_status read_view(const recurd_view *view, bool converts, const struct device *device,
                               struct pool_view *pool, struct error *error)
{
    if (check_element(view, converts, error))
        return error->status;
    const int64_t bytes = converts ? (int64_t)dtype_bytes(view->dtype) : view->element_bytes;
    if (view->rank < 2 || view->rank > RECURD_VIEW_MAX_RANK)
        return error_set(error, RECURD_INVALID, "it has %d axes, but must have 2 to %d", view->rank,
                         RECURD_VIEW_MAX_RANK);
    int64_t elements = 1; /* under the first two axes */
    for (int axis = 0; axis < view->rank; axis++) {
        if (view->shape[axis] < 1 || view->shape[axis] > INT32_MAX ||
            (axis > 1 && (elements *= view->shape[axis]) > MOST_PAGE_BYTES))
            return error_set(error, RECURD_INVALID, "its axis %d cannot have the length %" PRId64,
                             axis, view->shape[axis]);
    }
    if (!view->data || (uintptr_t)view->data % (uintptr_t)bytes)
        return error_set(error, RECURD_INVALID,
                         "it has no data, or is not aligned to its elements");
    const struct device_place place = device_locate(device, view->data);
    if (!place.reachable)
        return error_set(error, RECURD_INVALID, "it lies in %s, but the set is on %s", place.name,
                         device_describe(device)->id);

    *pool = (struct pool_view){.first = {.strided = view->data,
                                         .shape = {1, 1, 1, 1},
                                         .element_bytes = converts ? 0 : view->element_bytes,
                                         .strided_type = view->dtype,
                                         .dense_type = view->dtype},
                               .count = view->shape[0],
                               .stride = view->strides[0] * bytes};
    for (int axis = 1; axis < view->rank; axis++) {
        pool->first.shape[axis - 1] = (int32_t)view->shape[axis];
        pool->first.strides[axis - 1] = view->strides[axis] * bytes;
    }
    return RECURD_OK;
}

/* The shape of one slot's entry. Its first length is 0 if the layer lacks the piece. */
static struct tensor expect_piece(const struct op_shape *shape, enum layer_piece piece,
                                  bool v_first, int32_t element_bytes)
{
    if (piece == PIECE_SPARE)
        return (struct tensor){.rank = 1,
                               .shape = {shape->spare_bytes / (element_bytes ? element_bytes : 1)}};
    if (piece == PIECE_WINDOW)
        return (struct tensor){
            .rank = 2,
            .shape = {shape->conv_width ? shape->conv_width - 1 : 0, shape->conv_channels}};
    return (struct tensor){.rank = 3,
                           .shape = {shape->value_heads,
                                     v_first ? shape->value_dim : shape->key_dim,
                                     v_first ? shape->key_dim : shape->value_dim}};
}

static recurd_status read_piece(recurd_tensor_set *self, const recurd_view *views, size_t layer,
                                enum layer_piece piece, struct error *error)
{
    recurd_view view = {0};
    const struct op_shape *shape = &self->shapes[layer];
    if (views && sized_read_element(&view, sizeof view, views, layer, "recurd_view", error))
        return error->status;
    const bool is_wanted = expect_piece(shape, piece, false, 1).shape[0] > 0;
    if (is_wanted != (view.data != NULL))
        return error_set(error, RECURD_INVALID, "%s",
                         is_wanted ? "it is missing" : "the layer has none");
    if (!is_wanted)
        return RECURD_OK;

    struct pool_view *pool = &self->pieces[layer * PIECE_KINDS + piece];
    if (read_view(&view, piece != PIECE_SPARE, self->device, pool, error))
        return error->status;
    const struct tensor wanted =
        expect_piece(shape, piece, self->state_v_first, view.element_bytes);
    struct tensor found = {.rank = view.rank - 1};
    memcpy(found.shape, view.shape + 1, sizeof found.shape);
    if (!tensor_same_shape(&found, &wanted))
        return error_set(error, RECURD_INVALID, "each slot of it is %s, but must be %s",
                         tensor_shape_text(&found).text, tensor_shape_text(&wanted).text);
    const size_t bytes = strided_dense_bytes(&pool->first);
    if (piece == PIECE_SPARE && bytes != (size_t)shape->spare_bytes)
        return error_set(error, RECURD_INVALID, "each slot of it has %zu bytes, but must have %d",
                         bytes, shape->spare_bytes);
    self->snapshot_bytes += size_round_up(bytes, WIDEST_ELEMENT_BYTES);
    return RECURD_OK;
}

static recurd_status read_layers(recurd_tensor_set *self, const recurd_model *model,
                                 const recurd_tensor_set_args *args, struct error *error)
{
    const recurd_view *const views[PIECE_KINDS] = {args->states, args->windows, args->spares};
    self->layer_count = model->layer_count;
    self->state_v_first = args->state_v_first;
    self->shapes = calloc(self->layer_count, sizeof *self->shapes);
    self->pieces = calloc(self->layer_count * PIECE_KINDS, sizeof *self->pieces);
    if (!self->shapes || !self->pieces)
        return error_set(error, RECURD_NO_MEMORY, "no memory for a tensor set");
    memcpy(self->shapes, model->layers, self->layer_count * sizeof *self->shapes);
    for (size_t layer = 0; layer < self->layer_count; layer++)
        for (enum layer_piece piece = 0; piece < PIECE_KINDS; piece++)
            if (read_piece(self, views[piece], layer, piece, error))
                return error_wrap(error, "the %s of layer %zu", piece_names[piece], layer);
    return RECURD_OK;
}

/* Pages are packed, so every tensor's rows must keep the widest element aligned. */
static recurd_status measure_pages(recurd_tensor_set *self, struct error *error)
{
    int32_t widest = 1;
    for (size_t i = 0; i < self->page_count; i++)
        if (self->pages[i].first.element_bytes > widest)
            widest = self->pages[i].first.element_bytes;
    for (size_t i = 0; i < self->page_count; i++) {
        const struct pool_view *pool = &self->pages[i];
        if (pool->first.shape[0] != self->block_tokens)
            return error_set(error, RECURD_INVALID,
                             "page tensor %zu has %d tokens in a block, but the first has %d", i,
                             pool->first.shape[0], self->block_tokens);
        if (tensor_set_row_bytes(pool) % widest)
            return error_set(error, RECURD_INVALID,
                             "page tensor %zu has %" PRId64 " bytes for each token, which is not a "
                             "multiple of another's elements of %d bytes",
                             i, tensor_set_row_bytes(pool), widest);
        self->paging.token_bytes += tensor_set_row_bytes(pool);
    }
    if (self->paging.page_tokens < 1 ||
        self->paging.token_bytes > MOST_PAGE_BYTES / self->paging.page_tokens)
        return error_set(error, RECURD_INVALID,
                         "a page cannot have %d tokens of %" PRId64 " bytes; set page_tokens so "
                         "that it has up to 1 GiB",
                         self->paging.page_tokens, self->paging.token_bytes);
    return RECURD_OK;
}

static recurd_status read_pages(recurd_tensor_set *self, const recurd_tensor_set_args *args,
                                struct error *error)
{
    if (args->page_count > MOST_PAGE_TENSORS)
        return error_set(error, RECURD_TOO_LARGE, "%zu page tensors are more than the limit of %d",
                         args->page_count, MOST_PAGE_TENSORS);
    self->page_count = args->page_count;
    self->pages = calloc(self->page_count, sizeof *self->pages);
    self->paging.layout = strdup(args->layout ? args->layout : "");
    if (!self->pages || !self->paging.layout)
        return error_set(error, RECURD_NO_MEMORY, "no memory for a tensor set");
    for (size_t i = 0; i < self->page_count; i++) {
        recurd_view view;
        if (sized_read_element(&view, sizeof view, args->pages, i, "recurd_view", error) ||
            read_view(&view, false, self->device, &self->pages[i], error))
            return error_wrap(error, "page tensor %zu", i);
    }
    self->block_tokens = self->pages[0].first.shape[0];
    self->paging.page_tokens = args->page_tokens ? args->page_tokens : self->block_tokens;
    return measure_pages(self, error);
}

static recurd_status read_set(recurd_tensor_set *self, const recurd_model *model,
                              const recurd_tensor_set_args *given, struct error *error)
{
    recurd_tensor_set_args args;
    if (sized_read(&args, sizeof args, given, "recurd_tensor_set_args", error) ||
        devices_get(args.device ? args.device : "cpu", &self->device, error))
        return error->status;
    const bool has_layers = args.states || args.windows || args.spares;
    if (!has_layers && args.page_count == 0)
        return error_set(error, RECURD_INVALID, "a tensor set needs states, pages or both");
    if (has_layers && read_layers(self, model, &args, error))
        return error->status;
    return args.page_count > 0 ? read_pages(self, &args, error) : RECURD_OK;
}

recurd_status recurd_tensor_set_create(const recurd_model *model,
                                       const recurd_tensor_set_args *args,
                                       recurd_tensor_set **tensors)
{
    struct error error;
    *tensors = NULL;
    if (!model)
        return client_refuse_null();
    recurd_tensor_set *self = calloc(1, sizeof *self);
    if (!self) {
        error_set(&error, RECURD_NO_MEMORY, "no memory for a tensor set");
        return client_fail(&error);
    }
    atomic_init(&self->references, 1);
    if (read_set(self, model, args, &error)) {
        recurd_tensor_set_release(self);
        return client_fail(&error);
    }
    *tensors = self;
    return RECURD_OK;
}

void recurd_tensor_set_release(recurd_tensor_set *tensors)
{
    if (!tensors || atomic_fetch_sub(&tensors->references, 1) > 1)
        return;
    free(tensors->shapes);
    free(tensors->pieces);
    free(tensors->pages);
    free((char *)tensors->paging.layout);
    free(tensors);
}

size_t recurd_snapshot_bytes(const recurd_tensor_set *tensors)
{
    return tensors->snapshot_bytes;
}

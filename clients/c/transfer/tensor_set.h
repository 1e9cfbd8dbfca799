/*
 * A caller's tensors, checked against a model once, so that a transfer need check only its slots
 * and blocks. A wrong shape, type, alignment or device is RECURD_INVALID. A set never changes, and
 * any thread may use it.
 */
#ifndef CLIENTS_C_TRANSFER_TENSOR_SET_H
#define CLIENTS_C_TRANSFER_TENSOR_SET_H

#include "clients/c/client.h"
#include "kernels/strided.h"

#include <recurd/transfer.h>
#include <stdatomic.h>

enum layer_piece {
    PIECE_STATE,
    PIECE_WINDOW,
    PIECE_SPARE,
    PIECE_KINDS
};

/* A tensor whose first axis counts slots or blocks. It is all zero if a layer lacks the piece. */
struct pool_view {
    struct strided_copy first; /* of entry 0, with the same type on both sides */
    int64_t count;
    int64_t stride; /* in bytes */
};

struct recurd_tensor_set {
    atomic_int references;
    struct device *device;

    size_t layer_count;       /* 0 if it has no states */
    struct op_shape *shapes;  /* [layer_count] */
    struct pool_view *pieces; /* [layer_count, PIECE_KINDS] */
    bool state_v_first;
    size_t snapshot_bytes;

    size_t page_count;
    struct pool_view *pages; /* [page_count]; the first axis of each `first` counts tokens */
    int32_t block_tokens;
    struct paging paging; /* all zero if it has no pages */
};

/* What one token takes of a page tensor. */
static inline int64_t tensor_set_row_bytes(const struct pool_view *pool)
{
    const int32_t *shape = pool->first.shape;
    return (int64_t)shape[1] * shape[2] * shape[3] * pool->first.element_bytes;
}

/* The pages that so many tokens take. */
static inline int64_t tensor_set_pages(const recurd_tensor_set *tensors, int64_t tokens)
{
    const int32_t page_tokens = tensors->paging.page_tokens;
    return page_tokens ? (tokens + page_tokens - 1) / page_tokens : 0;
}

#endif

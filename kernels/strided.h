/*
 * Gathers strided tensors into dense memory, or scatters them back, on a device's stream. It serves
 * whole checkpoints, which lie in an engine's pools in any layout. Nothing is checked here, so the
 * only failure is that of queueing the work.
 */
#ifndef KERNELS_STRIDED_H
#define KERNELS_STRIDED_H

#include "kernels/device.h"
#include "protocol/base/dtype.h"

enum {
    STRIDED_RANK = 4,
    STRIDED_BATCH = 48 /* copies in one launch, which fit a kernel's 4 KiB of parameters */
};

enum strided_direction {
    STRIDED_GATHER, /* from `strided` to `dense` */
    STRIDED_SCATTER
};

/* One tensor of fewer than 2^31 elements. Both sides are aligned to their elements. */
struct strided_copy {
    char *strided;
    char *dense;                   /* row-major */
    int64_t strides[STRIDED_RANK]; /* in bytes */
    int32_t shape[STRIDED_RANK];

    /* Elements of 1, 2, 4, 8 or 16 bytes keep their bits. 0 converts between the types instead. */
    int32_t element_bytes;
    recurd_dtype strided_type;
    recurd_dtype dense_type;
};

static inline int64_t strided_elements(const struct strided_copy *copy)
{
    return (int64_t)copy->shape[0] * copy->shape[1] * copy->shape[2] * copy->shape[3];
}

static inline size_t strided_dense_element_bytes(const struct strided_copy *copy)
{
    return copy->element_bytes ? (size_t)copy->element_bytes : dtype_bytes(copy->dense_type);
}

static inline size_t strided_dense_bytes(const struct strided_copy *copy)
{
    return (size_t)strided_elements(copy) * strided_dense_element_bytes(copy);
}

/* Copies that run together. No two may write the same bytes. */
struct strided_batch {
    enum strided_direction direction;
    int32_t count;
    struct strided_copy copies[STRIDED_BATCH];
};

/* Adds a copy to the batch, and first queues the batch if it is full. */
recurd_status strided_add(struct device_stream *stream, struct strided_batch *batch,
                          struct strided_copy copy, struct error *error);

/* Queues what the batch holds, and empties it. */
recurd_status strided_flush(struct device_stream *stream, struct strided_batch *batch,
                            struct error *error);

#endif

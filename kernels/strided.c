#include "kernels/strided.h"

#include "kernels/backend.h"

enum {
    LAST = STRIDED_RANK - 1,
    WIDEST_BYTES = 16
};

/* Merges axes that follow one another in memory. Axes of length 1 end up first. */
static void merge_axes(struct strided_copy *copy)
{
    int kept = LAST;
    for (int axis = LAST - 1; axis >= 0; axis--) {
        const int32_t length = copy->shape[axis];
        const int64_t stride = copy->strides[axis];
        copy->shape[axis] = 1;
        copy->strides[axis] = 0;
        if (length == 1)
            continue;
        if (copy->shape[kept] > 1 && stride == copy->strides[kept] * copy->shape[kept]) {
            copy->shape[kept] *= length;
        } else {
            kept -= copy->shape[kept] > 1;
            copy->shape[kept] = length;
            copy->strides[kept] = stride;
        }
    }
}

/* Takes pairs of neighbours as one element, for as long as they are aligned. */
static void widen_elements(struct strided_copy *copy)
{
    uint64_t addresses = (uintptr_t)copy->strided | (uintptr_t)copy->dense;
    for (int axis = 0; axis < LAST; axis++)
        addresses |= (uint64_t)copy->strides[axis];
    while (copy->element_bytes < WIDEST_BYTES && copy->strides[LAST] == copy->element_bytes &&
           copy->shape[LAST] % 2 == 0 && addresses % (2 * (uint64_t)copy->element_bytes) == 0) {
        copy->shape[LAST] /= 2;
        copy->strides[LAST] = copy->element_bytes *= 2;
    }
}

recurd_status strided_add(struct device_stream *stream, struct strided_batch *batch,
                          struct strided_copy copy, struct error *error)
{
    if (strided_elements(&copy) == 0)
        return RECURD_OK;
    if (batch->count == STRIDED_BATCH && strided_flush(stream, batch, error))
        return error->status;
    if (copy.element_bytes == 0 && copy.strided_type == copy.dense_type)
        copy.element_bytes = (int32_t)dtype_bytes(copy.dense_type);
    merge_axes(&copy);
    if (copy.element_bytes > 0)
        widen_elements(&copy);
    batch->copies[batch->count++] = copy;
    return RECURD_OK;
}

recurd_status strided_flush(struct device_stream *stream, struct strided_batch *batch,
                            struct error *error)
{
    if (batch->count == 0)
        return RECURD_OK;
    BACKEND_ENTER(stream->device);
    const recurd_status status = backend->copy_strided(stream, batch, error);
    batch->count = 0;
    return status;
}

/* Gathering and scattering, with a job for each copy. */
#include "kernels/cpu/cpu.h"

#include <string.h>

enum {
    LAST = STRIDED_RANK - 1,
    ITEM_ELEMENTS = 16384, /* for one thread at a time */
    RUN_ELEMENTS = 1024    /* that are converted at a time */
};

struct strided_job {
    struct job job;
    enum strided_direction direction;
    struct strided_copy copy;
};

/* Elements at equal distances. */
struct run {
    char *first;
    int64_t stride;
};

static inline void move_each(struct run to, struct run from, int64_t count, size_t bytes)
{
    for (int64_t i = 0; i < count; i++)
        memcpy(to.first + i * to.stride, from.first + i * from.stride, bytes);
}

/* The sizes of a state's elements are spelt out, so that the compiler inlines their memcpy(). */
static void move(struct run to, struct run from, int64_t count, size_t bytes)
{
    if (to.stride == (int64_t)bytes && from.stride == (int64_t)bytes)
        memcpy(to.first, from.first, (size_t)count * bytes);
    else if (bytes == 4)
        move_each(to, from, count, 4);
    else if (bytes == 2)
        move_each(to, from, count, 2);
    else
        move_each(to, from, count, bytes);
}

static void convert(const struct strided_job *self, struct run strided, char *dense, int64_t count)
{
    const struct strided_copy *copy = &self->copy;
    const size_t bytes = dtype_bytes(copy->strided_type);
    float wide[RUN_ELEMENTS];
    char room[sizeof wide];
    const struct run packed = {room, (int64_t)bytes};
    if (self->direction == STRIDED_GATHER) {
        move(packed, strided, count, bytes);
        dtype_to_f32(copy->strided_type, room, wide, (size_t)count);
        dtype_from_f32(copy->dense_type, wide, dense, (size_t)count);
    } else {
        dtype_to_f32(copy->dense_type, dense, wide, (size_t)count);
        dtype_from_f32(copy->strided_type, wide, room, (size_t)count);
        move(strided, packed, count, bytes);
    }
}

static struct run run_from(const struct strided_copy *copy, int64_t index)
{
    char *first = copy->strided;
    for (int axis = LAST; axis >= 0; index /= copy->shape[axis--])
        first += index % copy->shape[axis] * copy->strides[axis];
    return (struct run){first, copy->strides[LAST]};
}

static int64_t least(int64_t a, int64_t b)
{
    return a < b ? a : b;
}

static void copy_item(const struct job *job, int64_t item, void *scratch)
{
    (void)scratch;
    const struct strided_job *self = (const struct strided_job *)job;
    const struct strided_copy *copy = &self->copy;
    const size_t bytes = strided_dense_element_bytes(copy);
    const int64_t end = least((item + 1) * ITEM_ELEMENTS, strided_elements(copy));
    for (int64_t index = item * ITEM_ELEMENTS, count; index < end; index += count) {
        const struct run strided = run_from(copy, index);
        const struct run dense = {copy->dense + (size_t)index * bytes, (int64_t)bytes};
        count = least(end - index, copy->shape[LAST] - index % copy->shape[LAST]);
        if (copy->element_bytes == 0) {
            count = least(count, RUN_ELEMENTS);
            convert(self, strided, dense.first, count);
        } else if (self->direction == STRIDED_GATHER) {
            move(dense, strided, count, bytes);
        } else {
            move(strided, dense, count, bytes);
        }
    }
}

recurd_status cpu_copy_strided(struct device_stream *stream, const struct strided_batch *batch,
                               struct error *error)
{
    for (int32_t i = 0; i < batch->count; i++) {
        const int64_t elements = strided_elements(&batch->copies[i]);
        const struct strided_job self = {
            .job = {.run = copy_item,
                    .bytes = sizeof self,
                    .items = (elements + ITEM_ELEMENTS - 1) / ITEM_ELEMENTS,
                    .cost_ns = elements},
            .direction = batch->direction,
            .copy = batch->copies[i],
        };
        if (cpu_stream_submit(stream, &self.job, error))
            return error->status;
    }
    return RECURD_OK;
}

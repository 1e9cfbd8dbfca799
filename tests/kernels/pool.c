#include "tests/kernels/pool.h"

#include "protocol/base/dtype.h"
#include "protocol/base/size.h"
#include "tests/kernels/rig.h"

#include <stdlib.h>
#include <string.h>

enum {
    GAP_BYTES = 48
};

struct pool pool_create(const struct op_shape *shape, unsigned flags, int32_t slot_count,
                        recurd_dtype dtype, int32_t window_rows)
{
    const struct op_layout layout = op_layout(shape);
    const bool bare = layout.window.bytes + layout.spare.bytes == 0;
    struct pool pool = {
        .shape = *shape,
        .layout = layout,
        .slot_count = slot_count,
        .slot_bytes = flags & POOL ? layout.bytes + GAP_BYTES
                      : bare       ? layout.state.bytes
                                   : layout.bytes,
        .progress_offset = layout.bytes,
        .slot_offsets = rig_malloc(slot_count * sizeof *pool.slot_offsets),
        .windows = {.dtype = RECURD_F32, .row_stride = shape->conv_channels, .channel_stride = 1},
        .windows_offset = layout.window.offset,
    };
    pool.bytes = slot_count * pool.slot_bytes;
    const int32_t rotation = flags & SLOT_TABLE ? 2 : 0;
    for (int32_t slot = 0; slot < slot_count; slot++)
        pool.slot_offsets[slot] = (slot + rotation) % slot_count * (int64_t)pool.slot_bytes;
    if (!(flags & WINDOW_POOL))
        return pool;

    const size_t window_bytes = (size_t)window_rows * shape->conv_channels * dtype_bytes(dtype);
    pool.windows.dtype = dtype;
    pool.windows.slot_bytes = (int64_t)size_round_up(window_bytes, 16) + GAP_BYTES;
    if (flags & CHANNELS_FIRST) {
        pool.windows.row_stride = 1;
        pool.windows.channel_stride = window_rows;
    }
    pool.windows_offset = pool.bytes;
    pool.bytes += slot_count * pool.windows.slot_bytes;
    return pool;
}

void pool_point_at(const struct pool *pool, char *copy, struct advance_states *states)
{
    advance_point_at_block(states, &pool->shape, copy);
    if (pool->windows.slot_bytes == 0)
        return;
    states->windows = pool->windows;
    states->windows.initial = states->windows.final = copy + pool->windows_offset;
    states->arrivals = NULL;
}

static size_t window_element(const struct pool *pool, int32_t slot, size_t row, size_t channel)
{
    const struct advance_windows *windows = &pool->windows;
    return pool->windows_offset +
           (windows->slot_bytes ? slot * windows->slot_bytes : pool->slot_offsets[slot]) +
           (row * windows->row_stride + channel * windows->channel_stride) *
               dtype_bytes(windows->dtype);
}

void pool_put_window(const struct pool *pool, char *image, int32_t slot, int32_t row, float *values)
{
    for (int32_t channel = 0; channel < pool->shape.conv_channels; channel++) {
        char *element = image + window_element(pool, slot, row, channel);
        dtype_from_f32(pool->windows.dtype, values + channel, element, 1);
        dtype_to_f32(pool->windows.dtype, element, values + channel, 1);
    }
}

void pool_copy_window(const struct pool *pool, char *to, const char *from, int32_t slot)
{
    for (int32_t row = 0; row < pool->shape.conv_width - 1; row++) {
        for (int32_t channel = 0; channel < pool->shape.conv_channels; channel++) {
            const size_t at = window_element(pool, slot, row, channel);
            memcpy(to + at, from + at, dtype_bytes(pool->windows.dtype));
        }
    }
}

void pool_transpose(const struct pool *pool, void *state, size_t element_bytes)
{
    const size_t rows = pool->v_first ? pool->shape.value_dim : pool->shape.key_dim;
    const size_t columns = pool->v_first ? pool->shape.key_dim : pool->shape.value_dim;
    const size_t head_bytes = rows * columns * element_bytes;
    char *old = rig_malloc(head_bytes);
    char *head = state;
    for (int32_t i = 0; i < pool->shape.value_heads; i++, head += head_bytes) {
        memcpy(old, head, head_bytes);
        for (size_t row = 0; row < rows; row++)
            for (size_t column = 0; column < columns; column++)
                memcpy(head + (column * rows + row) * element_bytes,
                       old + (row * columns + column) * element_bytes, element_bytes);
    }
    free(old);
}

const char *pool_part_at(const struct pool *pool, size_t offset)
{
    if (offset >= pool->slot_count * pool->slot_bytes)
        return "the pool of windows";
    offset %= pool->slot_bytes;
    if (offset < pool->layout.window.offset)
        return "a state that is not its own";
    if (offset < pool->layout.spare.offset)
        return "a window";
    if (offset < pool->progress_offset)
        return "spare bytes or arrivals";
    return "a progress record or a gap";
}

/*
 * The layout of a case's pool, and its images in host memory. A slot is a layer's block and, with
 * POOL, a progress record and a gap. Windows that have a pool of their own follow the last slot.
 */
#ifndef TESTS_KERNELS_POOL_H
#define TESTS_KERNELS_POOL_H

#include "tests/kernels/cases.h"

struct pool {
    struct op_shape shape;
    struct op_layout layout;
    bool v_first;
    int32_t slot_count;
    size_t slot_bytes;
    size_t progress_offset;
    int64_t *slot_offsets;          /* [slot_count] */
    struct advance_windows windows; /* without their bases */
    size_t windows_offset;          /* of slot 0's */
    size_t bytes;
};

/* `flags` are a case's. A window of its own has `window_rows` rows of `dtype`. */
struct pool pool_create(const struct op_shape *shape, unsigned flags, int32_t slot_count,
                        recurd_dtype dtype, int32_t window_rows);

/* Points the bases of `states` at a copy of the pool, for an advance in place. */
void pool_point_at(const struct pool *pool, char *copy, struct advance_states *states);

/* Stores a row of a slot's window, and rounds `values` as that does. */
void pool_put_window(const struct pool *pool, char *image, int32_t slot, int32_t row,
                     float *values);

/* Copies the first conv_width - 1 rows of a slot's window from one image to another. */
void pool_copy_window(const struct pool *pool, char *to, const char *from, int32_t slot);

/* Transposes each head of a state that has the pool's layout now, in elements of this size. */
void pool_transpose(const struct pool *pool, void *state, size_t element_bytes);

/* What a byte of the pool is part of. The string is static. */
const char *pool_part_at(const struct pool *pool, size_t offset);

#endif

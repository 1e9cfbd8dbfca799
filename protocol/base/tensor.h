/*
 * A view of a dense, row-major tensor in host memory, which it does not own. A view from outside
 * goes through tensor_check() first, which refuses a bad type, rank or size as RECURD_INVALID.
 */
#ifndef PROTOCOL_BASE_TENSOR_H
#define PROTOCOL_BASE_TENSOR_H

#include "protocol/base/error.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    TENSOR_MAX_RANK = 4
};

struct tensor {
    recurd_dtype dtype;
    int32_t rank;
    int64_t shape[TENSOR_MAX_RANK];
    const void *data; /* need not be aligned */
};

/* Checks the type, the rank, and that the size is sane. The functions below rely on that. */
recurd_status tensor_check(const struct tensor *tensor, struct error *error);

/* A checked tensor without data, from its type's name and its extents. */
recurd_status tensor_from_names(const char *dtype, const int64_t *shape, size_t rank,
                                struct tensor *tensor, struct error *error);

size_t tensor_elements(const struct tensor *tensor);
size_t tensor_bytes(const struct tensor *tensor);

/* The elements, and the bytes, under one index of the first axis. */
size_t tensor_row_elements(const struct tensor *tensor);
size_t tensor_row_bytes(const struct tensor *tensor);

/* Rows [first, first + count) of the first axis. */
struct tensor tensor_rows(const struct tensor *tensor, int64_t first, int64_t count);

/* A `token_stride` counts the elements from one row to the next. 0 becomes a dense tensor's. */
recurd_status tensor_settle_stride(const struct tensor *tensor, int64_t *token_stride,
                                   struct error *error);

/* From the first element to the end of the last, given a settled stride. */
size_t tensor_span_bytes(const struct tensor *tensor, int64_t token_stride);

bool tensor_same_shape(const struct tensor *a, const struct tensor *b);

/* The same type, shape and bytes; or both of rank 0. */
bool tensor_equal(const struct tensor *a, const struct tensor *b);

struct tensor_text {
    char text[TENSOR_MAX_RANK * 22 + 3];
};

/* "[3, 16, 128]" */
struct tensor_text tensor_shape_text(const struct tensor *tensor);

/* RECURD_NON_FINITE, with "name[2, 0, 5] is NaN", if an element is an infinity or a NaN. */
recurd_status tensor_check_finite(const struct tensor *tensor, const char *name,
                                  struct error *error);
recurd_status tensor_check_rows_finite(const struct tensor *tensor, int64_t first, int64_t count,
                                       const char *name, struct error *error);

#endif

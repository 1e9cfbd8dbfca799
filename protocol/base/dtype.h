/* Element types: their names, and conversions, which cannot fail. Buffers need not be aligned. */
#ifndef PROTOCOL_BASE_DTYPE_H
#define PROTOCOL_BASE_DTYPE_H

#include <recurd/types.h>
#include <stdbool.h>
#include <stddef.h>

static inline size_t dtype_bytes(recurd_dtype dtype)
{
    return dtype == RECURD_F32 ? 4 : 2;
}

/* "fp32", "fp16" or "bf16". */
const char *dtype_name(recurd_dtype dtype);

/* Takes those names and the usual others ("float32", "BF16", "half"), in any letter case. */
bool dtype_parse(const char *name, recurd_dtype *dtype);

void dtype_to_f32(recurd_dtype dtype, const void *from, float *to, size_t count);

/* Rounds to nearest, ties to even. */
void dtype_from_f32(recurd_dtype dtype, const float *from, void *to, size_t count);

/* The index of the first infinity or NaN, or `count` if there is none. */
size_t dtype_find_non_finite(recurd_dtype dtype, const void *data, size_t count);

#endif

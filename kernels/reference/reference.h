/* The operators token by token in float64: what every kernel is measured against. */
#ifndef KERNELS_REFERENCE_REFERENCE_H
#define KERNELS_REFERENCE_REFERENCE_H

#include "kernels/advance.h"

/* The caller owns every array. */
struct reference_result {
    const int32_t *heads; /* the value heads to compute; NULL means 0, 1, 2, ... */
    int32_t head_count;
    double *states;  /* [sequences, head_count, key_dim, value_dim]: initial in, final out */
    double *outputs; /* [tokens, head_count, value_dim] */

    /* NULL, or [chunks, head_count, key_dim, value_dim]: as in `struct advance`, without gaps. */
    double *chunk_states;

    /* [sequences, conv_width - 1, conv_channels]: initial in, final out. NULL starts from zero. */
    float *windows;
};

/*
 * Reads only the shape, options, inputs, cu_seqlens, sequences and `kept` of `advance`, whose
 * pointers must be host addresses. Uses every core, and takes some microseconds per token and head
 * of 128 x 128.
 */
void reference_advance(const struct advance *advance, const struct reference_result *result);

/* A sequence's length, or as much of it as is kept. */
int32_t reference_tokens_taken(const struct advance *advance, int64_t sequence);

#endif

/* One token of one head in float64, with every fused step done: the terms of the recurrence. */
#ifndef KERNELS_REFERENCE_TOKEN_H
#define KERNELS_REFERENCE_TOKEN_H

#include "kernels/advance.h"

/* Value columns never mix, so a job takes a strip of them. */
enum {
    TOKEN_COLUMNS = 64
};

struct token_source {
    const struct advance *advance;
    const float *window; /* the sequence's, before its first token; NULL is zero */
    int64_t sequence;
    int32_t head;
    int32_t first_column;
    int32_t columns;
};

struct token_step {
    double k[OP_MAX_HEAD_DIM];
    double v[TOKEN_COLUMNS];
    double beta;
};

struct token {
    double q[OP_MAX_HEAD_DIM];
    double decay[OP_MAX_HEAD_DIM];
    struct token_step steps[OP_MAX_HOUSEHOLDERS];
    double a[OP_MAX_HEAD_DIM]; /* rwkv7's */
    double b[OP_MAX_HEAD_DIM];
    double bonus[OP_MAX_HEAD_DIM]; /* rwkv6's */
    double skip[TOKEN_COLUMNS];    /* the output is (scale S'q + skip) gain */
    double gain[TOKEN_COLUMNS];
};

/* `index` counts packed tokens. */
void token_load(const struct token_source *source, int64_t index, struct token *token);

/*
 * The adjoint of token_load(), without a convolution: adds to the inputs' dense gradients, given
 * those of the token's terms. `d->decay` is that of the decay's logarithm.
 */
void token_add_gradients(const struct token_source *source, int64_t index, const struct token *d,
                         double *const *d_inputs);

/* The convolution's input at a channel, for a token that may lie before the sequence's first. */
float token_raw_input(const struct token_source *source, int64_t index, int32_t channel);

#endif

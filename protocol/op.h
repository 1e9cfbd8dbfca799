/* What an operator takes: the shape of a layer, its tensors and its options. */
#ifndef PROTOCOL_OP_H
#define PROTOCOL_OP_H

#include <stdbool.h>
#include <stdint.h>

enum {
    OP_MAX_HEAD_DIM = 256
};

enum op_kind {
    OP_GATED_DELTA_RULE,
    OP_KIND_COUNT
};

/* The roles a tensor can play. T counts packed tokens. */
enum op_input {
    OP_Q,       /* [T, key_heads, key_dim] */
    OP_K,       /* [T, key_heads, key_dim], of q's type */
    OP_V,       /* [T, value_heads, value_dim], of q's type, as is the output */
    OP_G,       /* [T, value_heads], any type; natural logarithms; absent means no decay */
    OP_BETA,    /* [T, value_heads], any type; absent means 1 */
    OP_A_LOG,   /* [value_heads], any type; needed by gate_in_kernel */
    OP_DT_BIAS, /* [value_heads], any type; used by gate_in_kernel; absent means 0 */
    OP_INPUT_COUNT
};

/* Value head h reads key head h / (value_heads / key_heads). */
struct op_shape {
    enum op_kind kind;
    int32_t key_heads;
    int32_t value_heads;
    int32_t key_dim;
    int32_t value_dim;
};

struct op_options {
    float scale;           /* multiplies the output; the default is already resolved */
    bool qk_l2norm;        /* q and k become x / sqrt(sum x^2 + 1e-6) */
    bool gate_in_kernel;   /* g becomes -exp(A_log) softplus(g + dt_bias) */
    bool beta_sigmoid;     /* beta becomes sigmoid(beta) ... */
    bool allow_neg_eigval; /* ... and then twice that */
};

#endif

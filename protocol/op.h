/* What an operator takes: the shape of a layer, its tensors and its options. */
#ifndef PROTOCOL_OP_H
#define PROTOCOL_OP_H

#include "protocol/error.h"
#include "protocol/tensor.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    OP_MAX_HEAD_DIM = 256,
    OP_MAX_HEADS = 1024,
    OP_MAX_OPTIONS = 16 /* of one operator */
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

/* Descriptors. Validation, the codec, the clients and the CLI all follow from these. */

enum op_axis {
    OP_AXIS_NONE,
    OP_AXIS_TOKENS,
    OP_AXIS_KEY_HEADS,
    OP_AXIS_VALUE_HEADS,
    OP_AXIS_KEY_DIM,
    OP_AXIS_VALUE_DIM
};

/* A tensor without a token axis is a learned parameter: a model may hold it, or a call send it. */
struct op_tensor_spec {
    const char *name;
    enum op_input input;
    enum op_axis axes[TENSOR_MAX_RANK];
    bool required;
    bool main_type; /* all such tensors, and the output, have one type */
};

enum op_option_type {
    OP_OPTION_FLAG,  /* a bool */
    OP_OPTION_NUMBER /* a float */
};

struct op_option_spec {
    const char *name;
    enum op_option_type type;
    size_t offset;            /* in struct op_options */
    unsigned needs_inputs;    /* a flag that is set needs each 1 << op_input here ... */
    const char *needs_option; /* ... and this flag */
};

struct op_descriptor {
    const char *name;
    const struct op_tensor_spec *tensors; /* the first is required, and gives T and the main type */
    size_t tensor_count;
    const struct op_option_spec *options;
    size_t option_count;
    struct op_tensor_spec output;
};

const struct op_descriptor *op_describe(enum op_kind kind);

/* These name the alternatives if there is no such thing. */
recurd_status op_find(const char *name, enum op_kind *kind, struct error *error);
recurd_status op_find_tensor(enum op_kind kind, const char *name,
                             const struct op_tensor_spec **spec, struct error *error);
recurd_status op_find_option(enum op_kind kind, const char *name,
                             const struct op_option_spec **spec, struct error *error);

static inline bool op_is_parameter(const struct op_tensor_spec *spec)
{
    return spec->axes[0] != OP_AXIS_TOKENS;
}

/* 1 << op_input for each of the operator's parameters. */
unsigned op_parameter_inputs(enum op_kind kind);

recurd_status op_check_shape(const struct op_shape *shape, struct error *error);
bool op_same_shape(const struct op_shape *a, const struct op_shape *b);

/* The fp32 tensor, without data, that `spec` describes for this many tokens. */
struct tensor op_expect(const struct op_tensor_spec *spec, const struct op_shape *shape,
                        int64_t tokens);

/* Likewise the state: [value_heads, key_dim, value_dim]. */
struct tensor op_state(const struct op_shape *shape);

struct op_options op_default_options(const struct op_shape *shape);
bool op_same_options(enum op_kind kind, const struct op_options *a, const struct op_options *b);

/* A flag's value is 0 or 1. */
double op_option_value(const struct op_option_spec *spec, const struct op_options *options);

/* The arguments of one call, gathered by name and then checked as a whole. */
struct op_call {
    struct op_shape shape;
    struct op_options options;
    struct tensor inputs[OP_INPUT_COUNT]; /* the rank is 0 if absent; the data is borrowed */
    int64_t tokens;                       /* set by op_call_check(), like the next */
    struct tensor output;                 /* without data */
};

void op_call_init(struct op_call *call, const struct op_shape *shape);
recurd_status op_call_set_tensor(struct op_call *call, const char *name,
                                 const struct tensor *tensor, struct error *error);
recurd_status op_call_set_option(struct op_call *call, const char *name, double value,
                                 struct error *error);

/* Checks presence, shapes and types. `held` has 1 << op_input for parameters that a model has. */
recurd_status op_call_check(struct op_call *call, unsigned held, struct error *error);

/* Checks that the tensors gathered so far are parameters of the right shape. */
recurd_status op_call_check_parameters(const struct op_call *call, struct error *error);

/* RECURD_NON_FINITE, naming the element, if a tensor holds an infinity or a NaN. */
recurd_status op_call_check_finite(const struct op_call *call, struct error *error);

/* The same for the parameters and some of the tokens. */
recurd_status op_call_check_tokens_finite(const struct op_call *call, int64_t first, int64_t count,
                                          struct error *error);

/* The bytes that one token takes in all inputs of a checked call. */
size_t op_call_token_bytes(const struct op_call *call);

/* Infers the head counts and sizes of `call->shape` from the tensors gathered so far. */
recurd_status op_call_infer_shape(const struct op_call *call, struct op_shape *shape,
                                  struct error *error);

#endif

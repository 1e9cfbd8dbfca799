/*
 * What an operator takes: the shape of a layer, its tensors and its options.
 *
 * Each operator has one descriptor, in op_table.c. A call's arguments are gathered by name into a
 * `struct op_call` and checked against it, in clients and daemon alike. A check that fails returns
 * RECURD_INVALID, or RECURD_TOO_LARGE, with a message that names the argument.
 */
#ifndef PROTOCOL_OPS_OP_H
#define PROTOCOL_OPS_OP_H

#include "protocol/base/error.h"
#include "protocol/base/tensor.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    OP_MAX_HEAD_DIM = 256, /* K */
    OP_MAX_VALUE_DIM = 1024,
    OP_MAX_HEADS = 1024,
    OP_MAX_OPTIONS = 16, /* of one operator */
    OP_MAX_HOUSEHOLDERS = 4,
    OP_MAX_CONV_WIDTH = 4,
    OP_MAX_SPARE_BYTES = 1 << 20
};

enum op_kind {
    OP_GATED_DELTA_RULE,
    OP_GATED_DELTA_PRODUCT,
    OP_KDA,
    OP_SIMPLE_GLA,
    OP_MAMBA2,
    OP_GLA,
    OP_RWKV6,
    OP_RWKV7,
    OP_KIND_COUNT
};

/*
 * The roles a tensor can play, whatever its operator calls it. T counts packed tokens. Those marked
 * "main" have one type, as does the output; the others may have any. The delta product has
 * `householders` rows of k, v and beta for each token.
 */
enum op_input {
    OP_Q,       /* main [T, key_heads, key_dim]; also r and C */
    OP_K,       /* main [T, key_heads, key_dim]; also B */
    OP_V,       /* main [T, value_heads, value_dim]; also x */
    OP_G,       /* [T, value_heads] or [T, value_heads, key_dim]; logarithms; also w and dt */
    OP_BETA,    /* [T, value_heads]; absent means 1 */
    OP_A_LOG,   /* [value_heads]; needed by gate_in_kernel */
    OP_DT_BIAS, /* one token's worth of g, added to it by gate_in_kernel and by mamba2 */
    OP_RATE,    /* [value_heads]: simple_gla's constant gate, and mamba2's A */
    OP_BONUS,   /* rwkv6's u: [value_heads, key_dim], or one such for each sequence */
    OP_A,       /* main [T, key_heads, key_dim]: rwkv7's a; with kk, the in-context rate */
    OP_B,       /* likewise its b */
    OP_KK,      /* likewise; a becomes -kk, and b becomes kk rate */
    OP_KA,      /* [key_heads, key_dim]; k becomes k (1 + (rate - 1) ka) */
    OP_SKIP,    /* mamba2's D: [value_heads] or [value_heads, value_dim] */
    OP_Z,       /* main [T, value_heads, value_dim]; the output is multiplied by silu(z) */

    /* Every operator has these. */
    OP_CONV_WEIGHT, /* [conv_channels, conv_width]; the last column meets the current token */
    OP_CONV_BIAS,   /* [conv_channels] */
    OP_SPARE,       /* [T, n], a row being spare_bytes; the last token's row stays in the slot */
    OP_PACKED,      /* main [T, op_channels()], in place of q, k and v; never reaches a kernel */
    OP_INPUT_COUNT
};

/* Value head h reads key head h / (value_heads / key_heads). */
struct op_shape {
    enum op_kind kind;
    int32_t key_heads;
    int32_t value_heads;
    int32_t key_dim;
    int32_t value_dim;
    int32_t householders;    /* of the delta product; 0 leaves it to each call, and counts as 1 */
    int32_t conv_width;      /* 0, or from 2: a causal convolution with SiLU over q, k and v */
    int32_t conv_channels;   /* op_channels() if there is a convolution, else 0 */
    int32_t spare_bytes;     /* a multiple of 4 */
    recurd_dtype state_type; /* fp32 or bf16; in a caller's own pool, also fp16 */
};

struct op_options {
    float scale;           /* multiplies the output; the default is already resolved */
    bool qk_l2norm;        /* q and k become x / sqrt(sum x^2 + 1e-6) */
    bool gate_in_kernel;   /* g becomes -exp(A_log) softplus(g + dt_bias) */
    bool beta_sigmoid;     /* beta becomes sigmoid(beta) */
    bool allow_neg_eigval; /* with beta_sigmoid, beta becomes 2 sigmoid(beta) */
    int32_t householders;  /* delta steps for each token; 1 unless it is the delta product */
    float lower_bound;     /* if not 0, g becomes lower_bound sigmoid(exp(A_log) (g + dt_bias)) */
    bool dt_softplus;      /* mamba2's step is dt + dt_bias, or the softplus of that */
    float dt_min;          /* mamba2's step is then clamped to this range */
    float dt_max;
};

/* Descriptors. Validation, the codec, the clients and the CLI all follow from these. */

enum op_axis {
    OP_AXIS_NONE,
    OP_AXIS_TOKENS,
    OP_AXIS_KEY_HEADS,
    OP_AXIS_VALUE_HEADS,
    OP_AXIS_KEY_DIM,
    OP_AXIS_VALUE_DIM,
    OP_AXIS_STEPS, /* householders; a caller may merge it into the axis of tokens */
    OP_AXIS_CHANNELS,
    OP_AXIS_CONV_WIDTH,
    OP_AXIS_SPARE,
    OP_AXIS_SEQUENCES,
    OP_AXIS_COUNT
};

/*
 * A tensor without a token axis is a learned parameter: a model may hold it, or a call send it. It
 * may come flattened, or with further axes of extent 1.
 */
struct op_tensor_spec {
    const char *name;
    enum op_input input;
    enum op_axis axes[TENSOR_MAX_RANK];
    enum op_axis wide_axes[TENSOR_MAX_RANK]; /* a parameter's second form, with one more axis */
    bool required;
    bool main_type;        /* all such tensors, and the output, have one type */
    unsigned replaced_by;  /* it must be absent if one of these 1 << op_input is present */
    unsigned needs_inputs; /* and if it is present, all of these must be */
};

enum op_option_type {
    OP_OPTION_FLAG,   /* a bool */
    OP_OPTION_NUMBER, /* a float */
    OP_OPTION_LIMIT,  /* a float, for which an infinity stands for the largest */
    OP_OPTION_COUNT   /* an int32_t */
};

struct op_option_spec {
    const char *name;
    enum op_option_type type;
    size_t offset;            /* in struct op_options */
    unsigned needs_inputs;    /* an option that is not 0 needs each 1 << op_input here */
    const char *needs_option; /* it needs this flag too, if there is one */
};

struct op_descriptor {
    const char *name;
    const struct op_tensor_spec *tensors; /* the first is required, and gives T and the main type */
    size_t tensor_count;
    const struct op_option_spec *options;
    size_t option_count;
    struct op_tensor_spec output;

    /* The form of the recurrence. Kernels choose their code by these, not by the operator. */
    bool channel_gates; /* g has a value for each key channel, rather than one for each head */
    bool delta;         /* a token's write depends on the state: the delta term, or rank two */
    bool rank_two;      /* a token adds b (a'S) as well as k v' */
    bool reads_first;   /* the output reads the state before the token's write, plus a bonus term */
    bool step_gate; /* g is a step size d: the decay is exp(d A), and the write is scaled by d */
};

const struct op_descriptor *op_describe(enum op_kind kind);

/* If the name is unknown, the message lists the known ones. */
recurd_status op_find(const char *name, enum op_kind *kind, struct error *error);
recurd_status op_find_tensor(enum op_kind kind, const char *name,
                             const struct op_tensor_spec **spec, struct error *error);
recurd_status op_find_option(enum op_kind kind, const char *name,
                             const struct op_option_spec **spec, struct error *error);

/* NULL if no tensor of the operator has that role. */
const struct op_tensor_spec *op_tensor(enum op_kind kind, enum op_input input);

static inline bool op_is_parameter(const struct op_tensor_spec *spec)
{
    return spec->axes[0] != OP_AXIS_TOKENS;
}

/* Whether a tensor is in the operator's own formula, and not one that every operator takes. */
static inline bool op_is_own(const struct op_tensor_spec *spec)
{
    return spec->input < OP_CONV_WEIGHT;
}

/* 1 << op_input for each of the operator's parameters. */
unsigned op_parameter_inputs(enum op_kind kind);

/* Shapes */

/* Checks that the kernels take such a layer. */
recurd_status op_check_kernel_shape(const struct op_shape *shape, struct error *error);

/* Also checks that a model may have it, which rules out fp16 states. */
recurd_status op_check_shape(const struct op_shape *shape, struct error *error);
bool op_same_shape(const struct op_shape *a, const struct op_shape *b);

/* The elements of one token's q, k and v together. */
int32_t op_channels(const struct op_shape *shape);

/* Where q, k or v starts among them, in the convolution and in the packed form. */
int32_t op_conv_offset(const struct op_shape *shape, const struct op_options *options,
                       enum op_input input);

/* The fp32 tensor, without data, that `spec` describes for this many tokens. */
struct tensor op_expect(const struct op_tensor_spec *spec, const struct op_shape *shape,
                        int64_t tokens);

/* Likewise a parameter's wide form, for this many sequences. Its rank is 0 if there is none. */
struct tensor op_expect_wide(const struct op_tensor_spec *spec, const struct op_shape *shape,
                             int64_t sequences);

/* Likewise the state as callers see it, whatever its stored type: [value_heads, K, V]. */
struct tensor op_state(const struct op_shape *shape);

struct op_part {
    size_t offset; /* a multiple of 16 */
    size_t bytes;  /* 0 if the layer has none */
};

/* The one block that a layer keeps for each sequence. A new sequence's is all zero. */
struct op_layout {
    struct op_part state;    /* at offset 0: [value_heads, key_dim, value_dim] of state_type */
    struct op_part window;   /* fp32 [conv_width - 1, conv_channels], oldest first */
    struct op_part spare;    /* the caller's bytes */
    struct op_part arrivals; /* int32_t [key_heads], with a convolution; zero between launches */
    size_t bytes;            /* a multiple of 16 */
};

struct op_layout op_layout(const struct op_shape *shape);

/* Options */

struct op_options op_default_options(const struct op_shape *shape);
bool op_same_options(enum op_kind kind, const struct op_options *a, const struct op_options *b);

/* A flag's value is 0 or 1. */
double op_option_value(const struct op_option_spec *spec, const struct op_options *options);

/* Names the options that are not at their default, and returns how many: at most OP_MAX_OPTIONS. */
size_t op_list_options(const struct op_shape *shape, const struct op_options *options,
                       const char **names, double *values);

/* Checks that the options' values are in range, and suit the layer. */
recurd_status op_check_options(const struct op_shape *shape, const struct op_options *options,
                               struct error *error);

/*
 * Checks that these tensors (1 << op_input) and options go together, and that none is missing.
 * `held` has the parameters that a model may supply.
 */
recurd_status op_check_presence(const struct op_shape *shape, const struct op_options *options,
                                unsigned given, unsigned held, struct error *error);

/*
 * The arguments of one call, gathered by name and then checked as a whole. The check gives every
 * tensor the shape of its spec, so that a row of one with tokens is a whole token.
 */
struct op_call {
    struct op_shape shape;
    struct op_options options;
    struct tensor inputs[OP_INPUT_COUNT];  /* the rank is 0 if absent; the data is borrowed */
    int64_t token_strides[OP_INPUT_COUNT]; /* once checked, as in struct advance_tensor */
    int64_t tokens;                        /* set by op_call_check(), like the next */
    struct tensor output;                  /* without data */
};

void op_call_init(struct op_call *call, const struct op_shape *shape);
recurd_status op_call_set_tensor(struct op_call *call, const char *name,
                                 const struct tensor *tensor, struct error *error);

/* The same for a tensor whose rows lie a settled stride apart. */
recurd_status op_call_set_strided(struct op_call *call, const char *name,
                                  const struct tensor *tensor, int64_t stride, struct error *error);

recurd_status op_call_set_option(struct op_call *call, const char *name, double value,
                                 struct error *error);

/* Checks presence, shapes and types. `held` has 1 << op_input for parameters that a model has. */
recurd_status op_call_check(struct op_call *call, unsigned held, struct error *error);

/* Checks that the tensors gathered so far are parameters that a model can hold. */
recurd_status op_call_check_parameters(struct op_call *call, struct error *error);

/* Gathers such parameters by name, and checks them. */
recurd_status op_call_hold(struct op_call *call, const char *const *names,
                           const struct tensor *tensors, size_t count, struct error *error);

/* Whether a checked call has a row of this parameter for each sequence. */
bool op_call_is_per_sequence(const struct op_call *call, enum op_input input);

/* Checks that every such parameter has this many rows. */
recurd_status op_call_check_sequences(const struct op_call *call, size_t sequences,
                                      struct error *error);

/* RECURD_NON_FINITE, naming the element, if a tensor holds an infinity or a NaN. */
recurd_status op_call_check_finite(const struct op_call *call, struct error *error);

/* The same for the parameters and some of the tokens. */
recurd_status op_call_check_tokens_finite(const struct op_call *call, int64_t first, int64_t count,
                                          struct error *error);

/* From the first element of a checked call's tensor to the end of its last. */
size_t op_call_span_bytes(const struct op_call *call, enum op_input input);

/* The bytes that one sequence takes in such a call's parameters. */
size_t op_call_sequence_bytes(const struct op_call *call);

/* The bytes that one token takes in all inputs of a checked call. */
size_t op_call_token_bytes(const struct op_call *call);

/*
 * Infers head counts and sizes, the convolution and the spare bytes from the tensors gathered so
 * far. What `call->shape` has already is kept.
 */
recurd_status op_call_infer_shape(const struct op_call *call, struct op_shape *shape,
                                  struct error *error);

#endif

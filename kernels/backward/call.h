/*
 * What the kernels of a backward pass are given. Every operator is brought to one recurrence, on
 * *rows*, of which a token has one to four:
 *
 *   e = v + S'a;    S = diag(e^g) S + b e';    o = S'q
 *
 * A *late* read, by a or q, sees the state as it is after the row's decay, and q also after its
 * write. An *early* one sees it as it was before the row.
 *
 *   operator          rows     a          b        v      q
 *   delta rule, KDA   1        -k, late   beta k   v      late
 *   delta product     n        -k, late   beta k   v      late, on the last row
 *   GLA, Mamba2       1        none       beta k   v      late
 *   RWKV-6            1        none       k        v      early
 *   RWKV-7            first    a, early   b        none   none
 *                     second   none       k        v      late
 *
 * A token's gate is on its first row, q includes `scale`, and Mamba2's step acts as beta. The chain
 * rules add Mamba2's D and z, and RWKV-6's bonus unless the kernels have.
 *
 * A pass has four parts, of which the first and the last are the same code on every device:
 *
 *   set-up       the rows' terms, where they are not the inputs themselves           set_up.h
 *   scans        forwards for e, and backwards for its gradient, which is also v's. They leave the
 *                state before each chunk, and the gradient of the state after it
 *   chunks       each on its own: the gradients of q, a, b and g, for every value head
 *   chain rules  from those to the gradients of the inputs and parameters            chain_rules.h
 */
#ifndef KERNELS_BACKWARD_CALL_H
#define KERNELS_BACKWARD_CALL_H

#include "kernels/backward/backward.h"

enum {
    STRIP_TOKENS = 32,      /* that the set-up and the chain rules take together */
    EXACT_CHUNK_ROWS = 128, /* between the states that an fp32 scan leaves */
    PART_CHANNELS = 16,     /* over which a kernel sums the gradient of a head's gate or beta */
    MAX_KEY_TENSORS = 1 + OP_MAX_HOUSEHOLDERS
};

/* [tokens, heads, width], with dense tokens. An absent one reads as zero, and ignores writes. */
struct view {
    void *data;
    int64_t token_stride;
    int32_t width;
    uint8_t dtype;
    bool has_quads; /* every four elements are aligned to their whole size */
};

/* Row number `step` of every token. The keys have key heads, and all else has value heads. */
struct step_views {
    struct view q, a, b; /* before their factors; `a` is absent if it is -b */
    struct view g;       /* if each channel has one */
    struct view v, d_output;
    struct view e, d_e;             /* bf16 for the tensor cores, with widths in multiples of 8 */
    struct view exact_e, exact_d_e; /* for the fp32 kernels */

    /*
     * Of q and b after their L2 norms, before scale and beta. The keys' have one sum for every
     * `summed_heads` value heads.
     */
    struct view d_q, d_a, d_b, d_g;
};

/* Of one row and value head. */
struct __attribute__((aligned(16))) row_factors {
    float q;   /* scale, over q's length if that is normalised */
    float key; /* 1, or 1 over b's length */
    float beta;
    float g; /* if the head has one */
};

struct __attribute__((aligned(8))) factor_gradients {
    float g, beta;
};

/* An input with key heads, whose gradient is the sum of those for its value heads. */
struct key_tensor {
    struct view input; /* absent without an L2 norm */
    struct view sums;  /* one for every `summed_heads` value heads */
    struct view gradient;
};

struct backward_call {
    struct op_shape shape;
    struct op_options options;
    const int32_t *cu_seqlens;
    int32_t sequences;
    int32_t tokens;
    int32_t steps;                           /* rows for each token */
    int32_t group;                           /* value heads for each key head */
    int32_t summed_heads, sums_per_key_head; /* their product is `group` */
    int32_t parts;                           /* of PART_CHANNELS, in K */
    int32_t unsummed_parts;                  /* of `d_factors`, unless the head is redone */
    bool delta;                              /* there is an `a` */
    bool tied;                               /* it is -b, before beta */
    bool early_a;
    bool early_q;
    bool channel_gates;
    bool step_gate;
    bool v_first;
    bool
        bonus_added; /* by the kernels, to the gradients of q, b and v, which are so rounded once */
    bool plain;      /* every view of a key or a gate has quads, and every key is bf16 */

    const float *initial;
    const float *d_final;
    float *d_initial;
    struct row_factors *factors;        /* [tokens, steps, value_heads] */
    struct factor_gradients *d_factors; /* [parts, tokens, steps, value_heads] */
    float *exact_states;                /* [chunks, value_heads, 2, V, parts PART_CHANNELS] */
    bool *too_hard; /* NULL, or [sequences, value_heads]: 16-bit operands have failed the head */
    struct step_views step[OP_MAX_HOUSEHOLDERS];

    /* The rest is for the set-up and the chain rules. A parameter's only token is 0. */
    struct view d_output;
    struct view inputs[OP_CONV_WEIGHT];
    struct view d_inputs[OP_CONV_WEIGHT];
    struct view strip_sums[OP_CONV_WEIGHT]; /* of parameters: [strips, value_heads, width] */
    int64_t parameter_elements[OP_CONV_WEIGHT];
    struct key_tensor keys[MAX_KEY_TENSORS];
    int32_t key_count;
    int32_t strips;
};

/* The parts of a pass that set_up.h and chain_rules.h hold, in their order. */
enum backward_stage {
    STAGE_CLEAR,
    STAGE_NORMS,
    STAGE_TERMS,
    STAGE_HEAD_GRADIENTS, /* the first behind the scans and the chunks */
    STAGE_KEY_GRADIENTS,
    STAGE_PARAMETER_GRADIENTS,
    STAGE_COUNT
};

/* How many independent items a stage has; 0 if the call has no need of it. */
int64_t backward_stage_items(const struct backward_call *call, enum backward_stage stage);

/* Hands out a workspace, or with a NULL base only measures it. */
struct carver {
    char *base;
    size_t used_bytes;
};

void *backward_carve(struct carver *carver, size_t bytes);

/* [tokens, heads, width], dense. While measuring, its data is not NULL, but leads nowhere. */
struct view backward_carve_view(struct carver *carver, int64_t tokens, int32_t heads, int32_t width,
                                recurd_dtype dtype);

/* Describes a pass, and places its arrays, but for those that only one kind of kernel has. */
void backward_describe(struct backward_call *call, const struct backward *backward,
                       const struct backward_plan *plan, struct carver *carver);

/* Places those of the fp32 kernels. */
void backward_place_exact_arrays(struct backward_call *call, struct carver *carver);

/* Each back end's half of backward_plan() and backward_launch(). */
size_t cpu_backward_workspace_bytes(const struct backward *backward,
                                    const struct backward_plan *plan);
recurd_status cpu_backward(struct device_stream *stream, const struct backward *backward,
                           const struct backward_plan *plan, void *workspace, struct error *error);
recurd_status gpu_backward_plan(const struct device *device, const struct backward *backward,
                                enum advance_kernel wanted, struct backward_plan *plan,
                                struct error *error);
recurd_status gpu_backward(struct device_stream *stream, const struct backward *backward,
                           const struct backward_plan *plan, void *workspace, struct error *error);

#endif

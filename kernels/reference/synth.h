/*
 * Seeded inputs. A value depends on the recipe and on its place alone, never on the thread count.
 *
 * By default q and k are normal and then scaled to unit length, v and the state are normal,
 * beta = sigmoid(normal) and g = logsigmoid(normal) / 16. An input that the options finish inside
 * the kernel is left raw. mamba2's dt and A make the same g; rwkv7's a and b come from a unit key
 * and a rate like beta.
 */
#ifndef KERNELS_REFERENCE_SYNTH_H
#define KERNELS_REFERENCE_SYNTH_H

#include "protocol/ops/op.h"

#include <recurd/types.h>
#include <stddef.h>

/* How a value head forgets. */
enum synth_gate {
    SYNTH_GATE_USUAL = 'u',
    SYNTH_GATE_NEVER = 'n',    /* g = 0 */
    SYNTH_GATE_SLOWLY = 's',   /* about e^-1 in 5,000 tokens */
    SYNTH_GATE_AT_ONCE = 'o',  /* g from -100 to -500 */
    SYNTH_GATE_RESETS = 'r',   /* slowly, but at once at one token in 160 */
    SYNTH_GATE_POSITIVE = 'p', /* slightly above 0 */
    SYNTH_GATE_WAVES = 'w',    /* grows by e^30 over 300 tokens, then shrinks by as much */
    SYNTH_GATE_BOUNDED = 'b',  /* -0.607 sigmoid(normal), as in RWKV-7 */
    SYNTH_GATE_MIXED = 'm',    /* by channel: never, at once, slowly, as usual, and so on again */
    SYNTH_GATE_LAST = 'l'      /* as usual, but the last channel never */
};

/* A field left at zero has its default. */
struct synth_recipe {
    uint64_t seed;
    const char *gates; /* a synth_gate per value head, repeated as needed */
    int32_t key_rank;  /* a head's keys span this many dimensions; 1 repeats one key */
    float beta;        /* the same for every token */
    float beta_scale;
    float key_scale;
    float value_scale;
    float state_scale;
    float gate_divisor; /* in place of 16 */
    unsigned with;      /* 1 << op_input for optional tensors to add, and for those to leave out */
    unsigned without;
};

struct synth {
    struct op_shape shape;
    struct op_options options;
    struct synth_recipe recipe;
};

/* 1 << op_input for the tensors that the shape, the options and the recipe call for. */
unsigned synth_inputs(const struct synth *synth);

/* Elements of `input` per token; for a parameter, which is one token long, in all. */
int64_t synth_width(const struct op_shape *shape, enum op_input input);

/* Writes `tokens` rows of `input`, `token_stride` elements apart, and nothing between them. */
void synth_input(const struct synth *synth, enum op_input input, recurd_dtype dtype, void *to,
                 int64_t tokens, int64_t token_stride);

/* Writes [sequences, value_heads, key_dim, value_dim]. */
void synth_states(const struct synth *synth, float *to, int64_t sequences);

/* 64 well-mixed bits for each seed and index. */
uint64_t synth_bits(uint64_t seed, uint64_t index);

#endif

/*
 * The inner loops: a short chunk of prepared steps passes over one tile of a state.
 *
 * A tile is all K rows of a few value columns, small enough to stay in the first-level cache. A
 * step j adds one product k_j u_j' to the state, and a token is one step or a few. Every read is of
 * the tile S as it was before the chunk, and makes up for the steps in between:
 *
 *     read(x) = gain S'x + sum over earlier steps i of mix_i u_i
 *     u_j = value_gain v_j + read(the step's recall), if it has one
 *     o_j = read(the step's query), if it has one
 *
 * The tile is then written once: S = diag(decay) S + sum over j of k_j (carry_j u_j)'. That takes
 * the multiply-adds of the plain recurrence, without its store for each. Operators differ in how
 * they prepare a chunk (rules.c), and share the sweep.
 */
#ifndef KERNELS_CPU_SWEEP_H
#define KERNELS_CPU_SWEEP_H

#include "kernels/cpu/host.h"
#include "protocol/ops/op.h"

#include <stdalign.h>

enum {
    SWEEP_STEPS = 8,
    SWEEP_MAX_TILE_COLUMNS = 64
};

/* Room for a head's keys or values. Loops may run on past the last, to a whole vector or tile. */
struct sweep_vector {
    alignas(CACHE_LINE_BYTES) float at[OP_MAX_HEAD_DIM];
};

struct sweep_read {
    int32_t probe; /* which of the chunk's; negative if there is no such read */
    float gain;
    float mix[SWEEP_STEPS]; /* a query's has the step's own too */
};

struct sweep_step {
    struct sweep_vector k;
    struct sweep_vector values; /* padded with zeros to whole tiles */
    struct sweep_vector outputs;
    struct sweep_read recall;
    struct sweep_read query;
    float value_gain;
    float carry;
};

/*
 * A row's factor is `decay` + `whole`, of which the latter is 0 or 1. That keeps the digits of a
 * factor near 1. If all rows have the same, only the first is set.
 */
struct sweep_chunk {
    struct sweep_step steps[SWEEP_STEPS];
    struct sweep_vector decay;
    struct sweep_vector whole;
    bool by_row;
    int32_t count; /* at least 1 */
    int32_t probe_count;
    const float *probes[2 * SWEEP_STEPS];
};

/* Strides count elements. `from` and `to` may be the same. */
struct sweep_tile {
    const float *from;
    ptrdiff_t from_stride;
    float *to;
    ptrdiff_t to_stride;
    int32_t rows;
    int32_t column; /* the tile's first, within each step's `values` */
};

/* Functions of vectors, whose results are within a few units of the last place. */
struct elementwise {
    float (*dot)(const float *x, const float *y, int32_t count);
    /* The dot products of `x` with the keys of a chunk's steps. */
    void (*overlaps)(const struct sweep_chunk *chunk, const float *x, int32_t count, float *to);
    void (*multiply)(struct sweep_vector *x, const struct sweep_vector *by, int32_t count);
    void (*add_product)(struct sweep_vector *sum, const struct sweep_vector *x,
                        const struct sweep_vector *y, int32_t count);
    void (*exp)(struct sweep_vector *x, int32_t count);
    void (*softplus)(struct sweep_vector *x, int32_t count);
    void (*sigmoid)(struct sweep_vector *x, int32_t count);
    void (*silu)(struct sweep_vector *x, int32_t count);
    /* Turns `decay` from a logarithm into the form that a chunk has. */
    void (*split_decay)(struct sweep_vector *decay, struct sweep_vector *whole, int32_t count);
};

/* The loops, compiled for one instruction set. */
struct sweeper {
    const char *name;
    int32_t tile_columns;
    /* If it returns true, the new tile is known to be finite. */
    bool (*sweep)(const struct sweep_tile *tile, struct sweep_chunk *chunk);
    const struct elementwise *elementwise;
};

extern const struct sweeper sweeper_portable;
extern const struct sweeper sweeper_avx2;
extern const struct sweeper sweeper_avx512;

#endif

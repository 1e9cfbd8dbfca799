/*
 * The inner loops: a short chunk of prepared tokens passes over one tile of a state.
 *
 * A tile is all K rows of a few value columns, small enough to stay in the first-level cache. Each
 * token j reads the tile S as it was before the chunk, and makes up for the tokens in between:
 *
 *     u_j = value_gain v_j + read_gain S'k_j + sum over i < j of read_mix_i u_i
 *     o_j = output_gain S'q_j + sum over i <= j of output_mix_i u_i
 *
 * The tile is then written once: S = decay S + sum over j of k_j (carry_j u_j)'. That is three
 * multiply-adds a token and element, as in the plain recurrence, without its store for each.
 * Operators differ in how they prepare a chunk (chunk.c), and share the sweep.
 */
#ifndef KERNELS_CPU_SWEEP_H
#define KERNELS_CPU_SWEEP_H

#include "kernels/cpu/host.h"
#include "protocol/op.h"

#include <stdalign.h>

enum {
    SWEEP_TOKENS = 8,
    SWEEP_MAX_TILE_COLUMNS = 64
};

struct sweep_token {
    alignas(CACHE_LINE_BYTES) float q[OP_MAX_HEAD_DIM];
    float k[OP_MAX_HEAD_DIM];
    float values[OP_MAX_HEAD_DIM]; /* v on entry, o on return; padded with zeros to whole tiles */
    float read_mix[SWEEP_TOKENS];
    float output_mix[SWEEP_TOKENS];
    float value_gain;
    float read_gain;
    float output_gain;
    float carry;
};

struct sweep_chunk {
    struct sweep_token tokens[SWEEP_TOKENS];
    int32_t count; /* at least 1 */
    float decay;
    bool mild; /* `decay` is 1 less than the factor, which keeps its digits when that is near 1 */
};

/* Strides count elements. `from` and `to` may be the same. */
struct sweep_tile {
    const float *from;
    ptrdiff_t from_stride;
    float *to;
    ptrdiff_t to_stride;
    int32_t rows;
    int32_t column; /* the tile's first, within each token's `values` */
};

/* The loops, compiled for one instruction set. */
struct sweeper {
    const char *name;
    int32_t tile_columns;
    /* If it returns true, the new tile is known to be finite. */
    bool (*sweep)(const struct sweep_tile *tile, struct sweep_chunk *chunk);
    float (*dot)(const float *x, const float *y, int32_t count);
};

extern const struct sweeper sweeper_portable;
extern const struct sweeper sweeper_avx2;
extern const struct sweeper sweeper_avx512;

#endif

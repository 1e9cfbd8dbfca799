/*
 * The inner loop: a block of prepared tokens passes over one tile of a state.
 *
 * A tile is all K rows of a few value columns, small enough to stay in the first-level cache. It
 * holds W, where the state is S = c W and c is the decay not yet applied. A token then costs three
 * multiply-adds an element, in one pass that also reads the state for the token after it:
 *
 *     u = value_gain v - read_gain W'k        W = fold(W) + k u'        o = output_gain W'q
 *
 * Operators differ in how they prepare tokens (tokens.c), and share the sweep.
 */
#ifndef KERNELS_CPU_SWEEP_H
#define KERNELS_CPU_SWEEP_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    SWEEP_MAX_TILE_COLUMNS = 64
};

enum sweep_fold {
    SWEEP_FOLD_NONE,
    SWEEP_FOLD_MILD, /* W + decay W, with decay = c - 1, which keeps its digits when c is near 1 */
    SWEEP_FOLD_STEEP /* decay W, with decay = c */
};

struct sweep_token {
    const float *q; /* [K] */
    const float *k; /* [K] */
    float *values;  /* v on entry and o on return, padded with zeros to whole tiles */
    float value_gain;
    float read_gain;
    float output_gain;
    float decay;
    enum sweep_fold fold;
};

/* Strides count elements. `from` and `to` are each either the packed tile or part of a state. */
struct sweep_tile {
    const float *from;
    ptrdiff_t from_stride;
    float *packed; /* [rows, tile_columns], where W lives between the first token and the last */
    float *to;
    ptrdiff_t to_stride;
    int32_t rows;
    int32_t column; /* the tile's first, within each token's `values` */
};

/* The loop, compiled for one instruction set. */
struct sweeper {
    const char *name;
    int32_t tile_columns;
    /* `count` is at least 1. If it returns true, the tile is known to be finite. */
    bool (*sweep)(const struct sweep_tile *tile, const struct sweep_token *tokens, int32_t count);
    float (*sum_squares)(const float *x, int32_t count);
};

extern const struct sweeper sweeper_portable;
extern const struct sweeper sweeper_avx2;
extern const struct sweeper sweeper_avx512;

#endif

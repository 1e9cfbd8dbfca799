/*
 * The loop of sweep.h, in the compiler's vector types. The build compiles this file once for each
 * instruction set, and says which in SWEEP_AVX512 or SWEEP_AVX2.
 */
#include "kernels/cpu/sweep.h"

#include <assert.h>
#include <math.h>

#if defined(SWEEP_AVX512)
#define SWEEPER sweeper_avx512
#define SWEEPER_NAME "AVX512"
#define LANES 16
#elif defined(SWEEP_AVX2)
#define SWEEPER sweeper_avx2
#define SWEEPER_NAME "AVX2"
#define LANES 8
#else
#define SWEEPER sweeper_portable
#define SWEEPER_NAME "portable"
#define LANES 4
#endif

enum {
    /* Two rows of sums then hide the latency of a multiply-add, and fit sixteen registers. */
    VECTORS = 4,
    TILE_COLUMNS = VECTORS * LANES
};
static_assert((int)TILE_COLUMNS <= (int)SWEEP_MAX_TILE_COLUMNS,
              "rows are padded to the widest tile");

typedef float vector __attribute__((vector_size(LANES * sizeof(float)), aligned(4), may_alias));

typedef float quad __attribute__((vector_size(4 * sizeof(float)), aligned(4), may_alias));

/* One row of a tile. Loops over it are unrolled, so that it lives in registers. */
struct row {
    vector at[VECTORS];
};

#define INLINE static inline __attribute__((always_inline))
/* NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a name to declare */
#define EACH_VECTOR(j) _Pragma("GCC unroll 4") for (int j = 0; j < VECTORS; j++)

INLINE struct row scaled(const void *from, float factor)
{
    struct row row;
    EACH_VECTOR (j)
        row.at[j] = ((const vector *)from)[j] * factor;
    return row;
}

INLINE void add_scaled(struct row *sum, const void *from, float factor)
{
    EACH_VECTOR (j)
        sum->at[j] += ((const vector *)from)[j] * factor;
}

/* add_scaled() to two rows, with one load of each vector. */
INLINE void add_scaled_twice(struct row *a, struct row *b, const void *from, float for_a,
                             float for_b)
{
    EACH_VECTOR (j) {
        vector loaded = ((const vector *)from)[j];
#if defined(SWEEP_AVX512) || defined(SWEEP_AVX2)
        __asm__("" : "+v"(loaded)); /* or GCC loads it for each use, and the loads set the pace */
#endif
        a->at[j] += loaded * for_a;
        b->at[j] += loaded * for_b;
    }
}

INLINE void store(void *to, const struct row *row)
{
    EACH_VECTOR (j)
        ((vector *)to)[j] = row->at[j];
}

INLINE float sum_lanes(vector lanes)
{
    const quad *quads = (const quad *)&lanes;
    quad sum = quads[0];
    for (int i = 1; i < LANES / 4; i++)
        sum += quads[i];
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

/* Finds u and o of token `t`, given u of those before it. */
INLINE void read_tile(const struct sweep_tile *tile, struct sweep_token *token, int32_t t,
                      struct row *u)
{
    struct row by_k = {0};
    struct row by_q = {0};
#pragma GCC unroll 2
    for (int32_t i = 0; i < tile->rows; i++)
        add_scaled_twice(&by_k, &by_q, tile->from + i * tile->from_stride, token->k[i],
                         token->q[i]);
    float *values = token->values + tile->column;
    struct row update = scaled(values, token->value_gain);
    struct row output = scaled(&by_q, token->output_gain);
    add_scaled(&update, &by_k, token->read_gain);
    for (int32_t i = 0; i < t; i++)
        add_scaled_twice(&update, &output, &u[i], token->read_mix[i], token->output_mix[i]);
    add_scaled(&output, &update, token->output_mix[t]);
    store(&u[t], &update);
    store(values, &output);
}

/* Fetches the same row of the tile to the right, so that memory is busy while this one is written.
 */
INLINE void prefetch_next_tile(const float *row)
{
    for (int at = 0; at < TILE_COLUMNS; at += CACHE_LINE_BYTES / (int)sizeof *row)
        __builtin_prefetch(row + TILE_COLUMNS + at, 0, 2);
}

/* Takes rows in pairs, an odd last one twice. Returns a sum that is finite only if they all are. */
INLINE float write_tile(struct sweep_tile tile, const struct sweep_chunk *chunk, int32_t count,
                        const struct row *u)
{
    const float decay = chunk->decay;
    const bool mild = chunk->mild;
    vector total = {0};
    for (int32_t i = 0; i < tile.rows; i += 2) {
        const int32_t next = i + 1 < tile.rows ? i + 1 : i;
        const float *old_upper = tile.from + i * tile.from_stride;
        const float *old_lower = tile.from + next * tile.from_stride;
        if (tile.from_stride > TILE_COLUMNS) {
            prefetch_next_tile(old_upper);
            prefetch_next_tile(old_lower);
        }
        struct row upper = scaled(old_upper, decay);
        struct row lower = scaled(old_lower, decay);
#pragma GCC unroll 8
        for (int32_t t = 0; t < count; t++)
            add_scaled_twice(&upper, &lower, &u[t], chunk->tokens[t].k[i],
                             chunk->tokens[t].k[next]);
        if (mild) {
            add_scaled(&upper, old_upper, 1);
            add_scaled(&lower, old_lower, 1);
        }
        store(tile.to + i * tile.to_stride, &upper);
        store(tile.to + next * tile.to_stride, &lower);
        add_scaled(&upper, &lower, 1);
        total += (upper.at[0] + upper.at[1]) + (upper.at[2] + upper.at[3]);
    }
    return sum_lanes(total);
}

static bool sweep(const struct sweep_tile *tile, struct sweep_chunk *chunk)
{
    struct row u[SWEEP_TOKENS];
    for (int32_t t = 0; t < chunk->count; t++)
        read_tile(tile, &chunk->tokens[t], t, u);
    for (int32_t t = 0; t < chunk->count; t++)
        u[t] = scaled(&u[t], chunk->tokens[t].carry);
    /* A decode step and a full chunk are each worth a loop that is compiled for their length. */
    if (chunk->count == 1)
        return isfinite(write_tile(*tile, chunk, 1, u));
    if (chunk->count == SWEEP_TOKENS)
        return isfinite(write_tile(*tile, chunk, SWEEP_TOKENS, u));
    return isfinite(write_tile(*tile, chunk, chunk->count, u));
}

static float dot(const float *x, const float *y, int32_t count)
{
    struct row sums = {0};
    int32_t i = 0;
    for (; i + TILE_COLUMNS <= count; i += TILE_COLUMNS)
        EACH_VECTOR (j)
            sums.at[j] += ((const vector *)(x + i))[j] * ((const vector *)(y + i))[j];
    for (; i + LANES <= count; i += LANES)
        sums.at[0] += *(const vector *)(x + i) * *(const vector *)(y + i);
    float rest = 0;
    for (; i < count; i++)
        rest += x[i] * y[i];
    return sum_lanes((sums.at[0] + sums.at[1]) + (sums.at[2] + sums.at[3])) + rest;
}

const struct sweeper SWEEPER = {SWEEPER_NAME, TILE_COLUMNS, sweep, dot};

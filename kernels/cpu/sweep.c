/*
 * The loop of sweep.h, in the compiler's vector types. The build compiles this file once for each
 * instruction set, and says which in SWEEP_AVX512 or SWEEP_AVX2.
 */
#include "kernels/cpu/sweep.h"

#include <assert.h>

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
    /* Eight running sums hide the latency of a multiply-add, and with u fit sixteen registers. */
    VECTORS = 4,
    TILE_COLUMNS = VECTORS * LANES
};
static_assert((int)TILE_COLUMNS <= (int)SWEEP_MAX_TILE_COLUMNS,
              "rows are padded to the widest tile");

typedef float vector __attribute__((vector_size(LANES * sizeof(float)), aligned(4), may_alias));

/* One row of a tile. Loops over it are unrolled, so that it lives in registers. */
struct row {
    vector at[VECTORS];
};

#define INLINE static inline __attribute__((always_inline))
#define EACH_VECTOR(j) _Pragma("GCC unroll 4") for (int j = 0; (j) < VECTORS; (j)++)

/* Where one pass finds W and leaves it. */
struct pass {
    const float *from;
    ptrdiff_t from_stride;
    float *to;
    ptrdiff_t to_stride;
    int32_t rows;
};

/* W'k */
INLINE struct row read_tile(const struct sweep_tile *tile, const float *k)
{
    struct row read = {0};
    for (int32_t i = 0; i < tile->rows; i++) {
        const vector *w = (const vector *)(tile->from + i * tile->from_stride);
        EACH_VECTOR (j)
            read.at[j] += w[j] * k[i];
    }
    return read;
}

/* Takes W'k in `read`, and leaves the new W'next_k there. `fold` is a constant in each caller. */
INLINE void step(struct pass pass, const struct sweep_token *token, enum sweep_fold fold,
                 const float *next_k, struct row *read, vector *values)
{
    const float *q = token->q;
    const float *k = token->k;
    const float decay = token->decay;
    struct row u;
    struct row output = {0};
    struct row next_read = {0};
    EACH_VECTOR (j)
        u.at[j] = values[j] * token->value_gain - read->at[j] * token->read_gain;

    for (int32_t i = 0; i < pass.rows; i++) {
        const vector *from = (const vector *)(pass.from + i * pass.from_stride);
        vector *to = (vector *)(pass.to + i * pass.to_stride);
        const float k_i = k[i];
        const float q_i = q[i];
        const float next_k_i = next_k[i];
        EACH_VECTOR (j) {
            vector w = from[j];
            if (fold == SWEEP_FOLD_NONE)
                w += u.at[j] * k_i;
            else if (fold == SWEEP_FOLD_MILD)
                w += w * decay + u.at[j] * k_i;
            else
                w = w * decay + u.at[j] * k_i;
            to[j] = w;
            output.at[j] += w * q_i;
            next_read.at[j] += w * next_k_i;
        }
    }
    EACH_VECTOR (j)
        values[j] = output.at[j] * token->output_gain;
    *read = next_read;
}

/* A product with an infinity or a NaN is never finite, so a finite W'k vouches for all of W. */
INLINE bool is_finite(const struct row *read)
{
    vector zeros = {0};
    EACH_VECTOR (j)
        zeros += read->at[j] * 0.0F;
    float zero = 0;
    for (int lane = 0; lane < LANES; lane++)
        zero += zeros[lane];
    return zero == 0;
}

static bool sweep(const struct sweep_tile *tile, const struct sweep_token *tokens, int32_t count)
{
    struct row read = read_tile(tile, tokens[0].k);
    for (int32_t t = 0; t < count; t++) {
        const bool first = t == 0;
        const bool last = t == count - 1;
        const struct pass pass = {
            .from = first ? tile->from : tile->packed,
            .from_stride = first ? tile->from_stride : TILE_COLUMNS,
            .to = last ? tile->to : tile->packed,
            .to_stride = last ? tile->to_stride : TILE_COLUMNS,
            .rows = tile->rows,
        };
        const struct sweep_token *token = &tokens[t];
        const float *next_k = last ? token->k : token[1].k;
        vector *values = (vector *)(token->values + tile->column);
        if (token->fold == SWEEP_FOLD_NONE)
            step(pass, token, SWEEP_FOLD_NONE, next_k, &read, values);
        else if (token->fold == SWEEP_FOLD_MILD)
            step(pass, token, SWEEP_FOLD_MILD, next_k, &read, values);
        else
            step(pass, token, SWEEP_FOLD_STEEP, next_k, &read, values);
    }
    return is_finite(&read);
}

static float sum_squares(const float *x, int32_t count)
{
    vector sums = {0};
    int32_t i = 0;
    for (; i + LANES <= count; i += LANES)
        sums += *(const vector *)(x + i) * *(const vector *)(x + i);
    float sum = 0;
    for (int lane = 0; lane < LANES; lane++)
        sum += sums[lane];
    for (; i < count; i++)
        sum += x[i] * x[i];
    return sum;
}

const struct sweeper SWEEPER = {SWEEPER_NAME, TILE_COLUMNS, sweep, sum_squares};

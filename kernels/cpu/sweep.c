/* The loop of sweep.h, in the compiler's vector types. */
#include "kernels/cpu/lanes.h"

#include <assert.h>
#include <math.h>

enum {
    /* Two rows of sums then hide the latency of a multiply-add, and fit sixteen registers. */
    VECTORS = 4,
    TILE_COLUMNS = VECTORS * LANES
};
static_assert((int)TILE_COLUMNS <= (int)SWEEP_MAX_TILE_COLUMNS,
              "rows are padded to the widest tile");

/* One row of a tile. Loops over it are unrolled, so that it lives in registers. */
struct row {
    vector at[VECTORS];
};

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

/* Finds S'x for every probe x. They are taken in pairs, an odd last one twice. */
INLINE void probe_tile(const struct sweep_tile *tile, const struct sweep_chunk *chunk,
                       struct row *found)
{
    for (int32_t p = 0; p < chunk->probe_count; p += 2) {
        const float *x = chunk->probes[p];
        const float *y = chunk->probes[p + 1 < chunk->probe_count ? p + 1 : p];
        struct row by_x = {0};
        struct row by_y = {0};
#pragma GCC unroll 2
        for (int32_t i = 0; i < tile->rows; i++)
            add_scaled_twice(&by_x, &by_y, tile->from + i * tile->from_stride, x[i], y[i]);
        store(&found[p], &by_x);
        store(&found[p + 1], &by_y);
    }
}

/* Finds u and o of step `t`, given u of those before it. */
INLINE void take_step(struct sweep_step *step, int32_t t, int32_t column, const struct row *found,
                      struct row *u)
{
    static const struct sweep_read nothing = {0};
    const struct sweep_read *recall = step->recall.probe >= 0 ? &step->recall : &nothing;
    const struct sweep_read *query = step->query.probe >= 0 ? &step->query : &nothing;
    struct row update = scaled(step->values.at + column, step->value_gain);
    struct row output = {0};
    if (recall != &nothing)
        add_scaled(&update, &found[recall->probe], recall->gain);
    if (query != &nothing)
        output = scaled(&found[query->probe], query->gain);
    for (int32_t i = 0; i < t; i++)
        add_scaled_twice(&update, &output, &u[i], recall->mix[i], query->mix[i]);
    add_scaled(&output, &update, query->mix[t]);
    store(&u[t], &update);
    store(step->outputs.at + column, &output);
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
                        bool by_row, const struct row *u)
{
    const float *decay = chunk->decay.at;
    const float *whole = chunk->whole.at;
    const float shared_decay = decay[0];
    const bool mild = whole[0] != 0;
    vector total = {0};
    for (int32_t i = 0; i < tile.rows; i += 2) {
        const int32_t next = i + 1 < tile.rows ? i + 1 : i;
        const float *old_upper = tile.from + i * tile.from_stride;
        const float *old_lower = tile.from + next * tile.from_stride;
        if (tile.from_stride > TILE_COLUMNS) {
            prefetch_next_tile(old_upper);
            prefetch_next_tile(old_lower);
        }
        struct row upper = scaled(old_upper, by_row ? decay[i] : shared_decay);
        struct row lower = scaled(old_lower, by_row ? decay[next] : shared_decay);
#pragma GCC unroll 8
        for (int32_t t = 0; t < count; t++)
            add_scaled_twice(&upper, &lower, &u[t], chunk->steps[t].k.at[i],
                             chunk->steps[t].k.at[next]);
        if (by_row || mild) {
            add_scaled(&upper, old_upper, by_row ? whole[i] : 1);
            add_scaled(&lower, old_lower, by_row ? whole[next] : 1);
        }
        store(tile.to + i * tile.to_stride, &upper);
        store(tile.to + next * tile.to_stride, &lower);
        add_scaled(&upper, &lower, 1);
        total += (upper.at[0] + upper.at[1]) + (upper.at[2] + upper.at[3]);
    }
    return sum_lanes(total);
}

/* A decode step and a full chunk are each worth a loop that is compiled for their length. */
INLINE float write_steps(const struct sweep_tile *tile, const struct sweep_chunk *chunk,
                         bool by_row, const struct row *u)
{
    if (chunk->count == 1)
        return write_tile(*tile, chunk, 1, by_row, u);
    if (chunk->count == SWEEP_STEPS)
        return write_tile(*tile, chunk, SWEEP_STEPS, by_row, u);
    return write_tile(*tile, chunk, chunk->count, by_row, u);
}

static bool sweep(const struct sweep_tile *tile, struct sweep_chunk *chunk)
{
    struct row found[2 * SWEEP_STEPS];
    struct row u[SWEEP_STEPS];
    probe_tile(tile, chunk, found);
    for (int32_t t = 0; t < chunk->count; t++)
        take_step(&chunk->steps[t], t, tile->column, found, u);
    for (int32_t t = 0; t < chunk->count; t++)
        u[t] = scaled(&u[t], chunk->steps[t].carry);
    return isfinite(chunk->by_row ? write_steps(tile, chunk, true, u)
                                  : write_steps(tile, chunk, false, u));
}

const struct sweeper FOR_ISA(sweeper) = {ISA_NAME, TILE_COLUMNS, sweep, &FOR_ISA(elementwise)};

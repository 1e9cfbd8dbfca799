#include "tests/kernels/compare.h"

#include "kernels/reference/accuracy.h"
#include "kernels/reference/parallel.h"
#include "protocol/base/dtype.h"
#include "tests/kernels/rig.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    TILE_TOKENS = 64,
    TILE_SLACK = 4,
    TILES_PER_JOB = 64,
    /* A tile with fewer elements may be small by chance, so it is measured against the whole. */
    REPRESENTATIVE_ELEMENTS = 4096
};

struct tile {
    int32_t sequence;
    int32_t head;
    int32_t first_row;
    int32_t rows;
    bool exact; /* padding's outputs, or an empty sequence's state */
    const char *got;
    const double *want;
    struct accuracy accuracy;
};

struct tiling {
    const char *row_name;
    recurd_dtype dtype;
    size_t row_elements;
    size_t row_stride;
    struct tile *tiles;
    int64_t count;
};

static void measure_row(const struct tiling *tiling, const struct tile *tile, int32_t row,
                        struct accuracy *accuracy)
{
    const size_t offset = row * tiling->row_stride;
    accuracy_add(accuracy, tiling->dtype, tile->got + offset * dtype_bytes(tiling->dtype),
                 tile->want + offset, tiling->row_elements);
}

static void measure_tiles(const void *context, int64_t job)
{
    const struct tiling *tiling = context;
    for (int64_t i = job * TILES_PER_JOB; i < (job + 1) * TILES_PER_JOB && i < tiling->count; i++)
        for (int32_t row = 0; row < tiling->tiles[i].rows; row++)
            measure_row(tiling, &tiling->tiles[i], row, &tiling->tiles[i].accuracy);
}

static double mean_square(const struct accuracy *accuracy)
{
    return accuracy->squared_value / (double)accuracy->count;
}

static double allowed_mean_square(const struct tile *tile, const struct accuracy *whole,
                                  double bound)
{
    double size = mean_square(&tile->accuracy);
    if (tile->accuracy.count < REPRESENTATIVE_ELEMENTS)
        size = fmax(size, mean_square(whole));
    return tile->exact ? 0 : pow(TILE_SLACK * bound, 2) * size;
}

static bool exceeds(const struct accuracy *accuracy, double allowed)
{
    return !(accuracy->squared_error <= allowed * (double)accuracy->count);
}

static int32_t first_bad_row(const struct tiling *tiling, const struct tile *tile, double allowed)
{
    for (int32_t row = 0; row < tile->rows; row++) {
        struct accuracy accuracy = {0};
        measure_row(tiling, tile, row, &accuracy);
        if (exceeds(&accuracy, allowed))
            return tile->first_row + row;
    }
    return tile->first_row;
}

/* Frees the tiles. */
static struct comparison judge(struct tiling *tiling, double bound)
{
    parallel_for((tiling->count + TILES_PER_JOB - 1) / TILES_PER_JOB, measure_tiles, tiling);
    struct accuracy whole = {0};
    for (int64_t i = 0; i < tiling->count; i++)
        accuracy_merge(&whole, &tiling->tiles[i].accuracy);

    const struct tile *first = NULL;
    long bad_tiles = 0;
    for (int64_t i = tiling->count - 1; i >= 0; i--) {
        const struct tile *tile = &tiling->tiles[i];
        if (exceeds(&tile->accuracy, allowed_mean_square(tile, &whole, bound))) {
            first = tile;
            bad_tiles++;
        }
    }

    struct comparison result = {.holds = !first && accuracy_within(&whole, bound),
                                .error = accuracy_error(&whole)};
    if (first)
        snprintf(result.fault, sizeof result.fault, "seq %d head %d %s %d: %.2g, %ld/%ld tiles",
                 first->sequence, first->head, tiling->row_name,
                 first_bad_row(tiling, first, allowed_mean_square(first, &whole, bound)),
                 accuracy_error(&first->accuracy), bad_tiles, (long)tiling->count);
    else if (!result.holds)
        snprintf(result.fault, sizeof result.fault, "bound %g, peak %.2g", bound,
                 whole.largest_error / whole.largest_value);
    free(tiling->tiles);
    return result;
}

struct comparison compare_outputs(const struct problem *problem, const char *outputs, double bound)
{
    const struct op_shape *shape = &problem->advance.shape;
    const struct lengths *lengths = &problem->lengths;
    const size_t most = (size_t)lengths->tokens / TILE_TOKENS + lengths->sequences;
    struct tiling tiling = {.row_name = "token",
                            .dtype = problem->dtype,
                            .row_elements = shape->value_dim,
                            .row_stride = problem_output_width(problem),
                            .tiles = rig_malloc(most * shape->value_heads * sizeof(struct tile))};

    for (int32_t i = 0; i < lengths->sequences; i++) {
        const int32_t length =
            problem_turns_non_finite(problem, i) ? 0 : problem_length(problem, i);
        for (int32_t token = 0; token < length; token += TILE_TOKENS) {
            for (int32_t head = 0; head < shape->value_heads; head++) {
                const size_t offset = (lengths->cu_seqlens[i] + token) * tiling.row_stride +
                                      head * tiling.row_elements;
                tiling.tiles[tiling.count++] = (struct tile){
                    .sequence = i,
                    .head = head,
                    .first_row = token,
                    .rows = length - token < TILE_TOKENS ? length - token : TILE_TOKENS,
                    .exact = problem_is_padding(problem, i),
                    .got = outputs + offset * dtype_bytes(problem->dtype),
                    .want = problem->want_outputs + offset};
            }
        }
    }
    return judge(&tiling, bound);
}

static int32_t state_rows(const struct pool *pool)
{
    return pool->v_first ? pool->shape.value_dim : pool->shape.key_dim;
}

static struct tiling state_tiling(const struct pool *pool, size_t states)
{
    const size_t row = pool->v_first ? pool->shape.key_dim : pool->shape.value_dim;
    return (struct tiling){.row_name = "row",
                           .dtype = RECURD_F32,
                           .row_elements = row,
                           .row_stride = row,
                           .tiles =
                               rig_malloc(states * pool->shape.value_heads * sizeof(struct tile))};
}

struct comparison compare_states(const struct problem *problem, const char *pool, double bound)
{
    const struct op_shape *shape = &problem->advance.shape;
    struct tiling tiling = state_tiling(&problem->pool, problem->state_count);
    tiling.dtype = shape->state_type;

    for (int32_t i = 0; i < problem->state_count; i++) {
        const struct problem_state *state = &problem->states[i];
        if (problem_turns_non_finite(problem, state->sequence))
            continue;
        for (int32_t head = 0; head < shape->value_heads; head++) {
            const size_t offset = (size_t)head * shape->key_dim * shape->value_dim;
            tiling.tiles[tiling.count++] =
                (struct tile){.sequence = state->sequence,
                              .head = head,
                              .rows = state_rows(&problem->pool),
                              .exact = state->tokens == 0,
                              .got = pool + problem->pool.slot_offsets[state->slot] +
                                     offset * dtype_bytes(tiling.dtype),
                              .want = state->want + offset};
        }
    }
    return judge(&tiling, bound);
}

/* Rows are counted on through a sequence's chunks. A first chunk's state is a plain copy. */
struct comparison compare_chunk_states(const struct problem *problem, const char *states,
                                       double bound)
{
    const struct op_shape *shape = &problem->advance.shape;
    const int32_t *first = problem->first_chunks;
    const int32_t heads = shape->value_heads;
    struct tiling tiling = state_tiling(&problem->pool, first[problem->lengths.sequences]);

    for (int32_t i = 0; i < problem->lengths.sequences; i++) {
        if (problem_is_padding(problem, i))
            continue;
        for (int32_t matrix = first[i] * heads; matrix < first[i + 1] * heads; matrix++) {
            const size_t offset = (size_t)matrix * shape->key_dim * shape->value_dim;
            const int32_t chunk = matrix / heads - first[i];
            tiling.tiles[tiling.count++] =
                (struct tile){.sequence = i,
                              .head = matrix % heads,
                              .first_row = chunk * state_rows(&problem->pool),
                              .rows = state_rows(&problem->pool),
                              .exact = chunk == 0,
                              .got = states + offset * sizeof(float),
                              .want = problem->want_chunk_states + offset};
        }
    }
    return judge(&tiling, bound);
}

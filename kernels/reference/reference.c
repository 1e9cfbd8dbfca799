#include "kernels/reference/reference.h"

#include "kernels/reference/parallel.h"
#include "kernels/reference/token.h"

#include <math.h>
#include <string.h>

enum {
    WORTH_THREADS = 64, /* tokens times heads */
    SUMS = 32           /* as many as fit the registers */
};

struct job {
    const struct advance *advance;
    const struct reference_result *result;
    int32_t strips;
};

/* Some columns of a head's state. */
struct strip {
    _Alignas(64) double at[OP_MAX_HEAD_DIM][TOKEN_COLUMNS];
    int32_t rows;
};

/* to = S' diag(weights) x, where `weights` may be NULL. */
INNER_LOOP static void read_state(const struct strip *state, const double *x, const double *weights,
                                  double *to)
{
    for (int first = 0; first < TOKEN_COLUMNS; first += SUMS) {
        double sum[SUMS] = {0};
        for (int32_t row = 0; row < state->rows; row++) {
            const double factor = weights ? x[row] * weights[row] : x[row];
#pragma GCC unroll 32
            for (int column = 0; column < SUMS; column++)
                sum[column] += factor * state->at[row][first + column];
        }
        memcpy(to + first, sum, sizeof sum);
    }
}

/* S = diag(decay) S + k v', where `decay` may be NULL. */
INNER_LOOP static void write_state(struct strip *restrict state, const double *decay,
                                   const double *k, const double *restrict v)
{
    for (int32_t row = 0; row < state->rows; row++) {
        const double kept = decay ? decay[row] : 1;
        const double key = k[row];
        for (int column = 0; column < TOKEN_COLUMNS; column++)
            state->at[row][column] = kept * state->at[row][column] + key * v[column];
    }
}

/* S = diag(decay) S;  S += k (beta (v - S'k))' */
static void take_delta_step(struct strip *state, const double *decay, const struct token_step *step)
{
    double update[TOKEN_COLUMNS];
    read_state(state, step->k, decay, update);
    for (int column = 0; column < TOKEN_COLUMNS; column++)
        update[column] = step->beta * (step->v[column] - update[column]);
    write_state(state, decay, step->k, update);
}

/* Advances the state by one token, and gives its output before the scale. */
static void take_token(const struct advance *advance, struct strip *state,
                       const struct token *token, double *output)
{
    const struct op_descriptor *op = op_describe(advance->shape.kind);
    const struct token_step *first = token->steps;
    if (op->reads_first) {
        double own = 0;
        for (int32_t row = 0; row < state->rows; row++)
            own += token->q[row] * token->bonus[row] * first->k[row];
        read_state(state, token->q, NULL, output);
        for (int column = 0; column < TOKEN_COLUMNS; column++)
            output[column] += own * first->v[column];
        write_state(state, token->decay, first->k, first->v);
        return;
    }
    if (op->rank_two) {
        double recalled[TOKEN_COLUMNS];
        read_state(state, token->a, NULL, recalled);
        write_state(state, token->decay, token->b, recalled);
        write_state(state, NULL, first->k, first->v);
    } else if (op->delta) {
        take_delta_step(state, token->decay, first);
        for (int32_t step = 1; step < advance->options.householders; step++)
            take_delta_step(state, NULL, &token->steps[step]);
    } else {
        write_state(state, token->decay, first->k, first->v);
    }
    read_state(state, token->q, NULL, output);
}

int32_t reference_tokens_taken(const struct advance *advance, int64_t sequence)
{
    const int32_t length = advance->cu_seqlens[sequence + 1] - advance->cu_seqlens[sequence];
    return advance->kept && advance->kept[sequence] < length ? advance->kept[sequence] : length;
}

static size_t window_elements(const struct op_shape *shape)
{
    return op_layout(shape).window.bytes / sizeof(float);
}

static int64_t chunks_before(const struct advance *advance, int64_t sequence)
{
    int64_t chunks = 0;
    for (const int32_t *bounds = advance->cu_seqlens; sequence > 0; sequence--, bounds++)
        chunks += (bounds[1] - bounds[0] + ADVANCE_CHUNK_TOKENS - 1) / ADVANCE_CHUNK_TOKENS;
    return chunks;
}

static void store(const struct strip *state, const struct token_source *source, double *matrices,
                  int64_t index)
{
    const int64_t width = source->advance->shape.value_dim;
    double *to = matrices + index * state->rows * width + source->first_column;
    for (int32_t row = 0; row < state->rows; row++, to += width)
        memcpy(to, state->at[row], source->columns * sizeof(double));
}

static void run_strip(const void *context, int64_t index)
{
    const struct job *job = context;
    const struct advance *advance = job->advance;
    const struct reference_result *result = job->result;
    const int64_t width = advance->shape.value_dim;
    const int64_t matrix = index / job->strips;
    const int64_t sequence = matrix / result->head_count;
    const int32_t place = (int32_t)(matrix % result->head_count);
    const int32_t first_column = (int32_t)(index % job->strips) * TOKEN_COLUMNS;
    const int32_t left = advance->shape.value_dim - first_column;
    const struct token_source source = {
        .advance = advance,
        .window =
            result->windows ? result->windows + sequence * window_elements(&advance->shape) : NULL,
        .sequence = sequence,
        .head = result->heads ? result->heads[place] : place,
        .first_column = first_column,
        .columns = left < TOKEN_COLUMNS ? left : TOKEN_COLUMNS};

    struct strip state = {.rows = advance->shape.key_dim};
    const double *stored = result->states + matrix * state.rows * width + first_column;
    for (int32_t row = 0; row < state.rows; row++)
        memcpy(state.at[row], stored + row * width, source.columns * sizeof(double));

    struct token token = {0};
    int64_t chunk = result->chunk_states ? chunks_before(advance, sequence) : 0;
    for (int32_t done = 0; done < reference_tokens_taken(advance, sequence); done++) {
        const int64_t t = advance->cu_seqlens[sequence] + done;
        if (result->chunk_states && done % ADVANCE_CHUNK_TOKENS == 0)
            store(&state, &source, result->chunk_states, chunk++ * result->head_count + place);
        double read[TOKEN_COLUMNS];
        token_load(&source, t, &token);
        take_token(advance, &state, &token, read);
        double *output = result->outputs + (t * result->head_count + place) * width + first_column;
        for (int32_t i = 0; i < source.columns; i++)
            output[i] = (advance->options.scale * read[i] + token.skip[i]) * token.gain[i];
    }
    store(&state, &source, result->states, matrix);
}

/* Rows move towards the front, so each is read before it is written. */
static void slide_window(const struct advance *advance, int64_t sequence, float *window)
{
    const struct op_shape *shape = &advance->shape;
    const struct token_source source = {advance, window, sequence};
    const int64_t end = advance->cu_seqlens[sequence] + reference_tokens_taken(advance, sequence);
    for (int64_t t = end - (shape->conv_width - 1); t < end; t++)
        for (int32_t channel = 0; channel < shape->conv_channels; channel++)
            *window++ = token_raw_input(&source, t, channel);
}

void reference_advance(const struct advance *advance, const struct reference_result *result)
{
    const struct job job = {advance, result,
                            (advance->shape.value_dim + TOKEN_COLUMNS - 1) / TOKEN_COLUMNS};
    const int64_t strips = (int64_t)advance->sequences * result->head_count * job.strips;
    if (strips > 0 &&
        (int64_t)advance->cu_seqlens[advance->sequences] * result->head_count >= WORTH_THREADS)
        parallel_for(strips, run_strip, &job);
    else
        for (int64_t i = 0; i < strips; i++)
            run_strip(&job, i);
    for (int64_t i = 0; result->windows && i < advance->sequences; i++)
        slide_window(advance, i, result->windows + i * window_elements(&advance->shape));
}

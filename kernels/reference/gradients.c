/*
 * A token is a list of moves on the state, each of which is undone by its own adjoint. This shares
 * neither code nor method with kernels/backward, and finite differences check it in turn.
 */
#include "kernels/reference/gradients.h"

#include "kernels/reference/parallel.h"
#include "kernels/reference/token.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum {
    KEPT_EVERY = 8, /* tokens between the states that are kept; the others are computed again */
    MOST_STATES =
        OP_MAX_HOUSEHOLDERS + 2 /* in one token: before it, decayed, and after each write */
};

typedef double line[TOKEN_COLUMNS]; /* of a strip: a channel of the state, or a value */

struct job {
    const struct advance *advance;
    const struct reference_gradients *gradients;
};

/* A token, and all that it computes on a strip. */
struct trace {
    struct token token;
    line *states[MOST_STATES];
    line found[OP_MAX_HOUSEHOLDERS]; /* v - S'k, or S'a */
    line read;                       /* the output before scale, skip and gain */
};

static void *allocate(size_t bytes)
{
    void *memory = calloc(1, bytes ? bytes : 1);
    if (!memory)
        abort();
    return memory;
}

/* to += factor S'x */
INNER_LOOP static void add_read(double *restrict to, double factor, line *state, const double *x,
                                int32_t rows)
{
    for (int32_t row = 0; row < rows; row++)
        for (int column = 0; column < TOKEN_COLUMNS; column++)
            to[column] += factor * x[row] * state[row][column];
}

/* S += factor x y' */
INNER_LOOP static void add_outer(line *restrict state, double factor, const double *x,
                                 const double *y, int32_t rows)
{
    for (int32_t row = 0; row < rows; row++)
        for (int column = 0; column < TOKEN_COLUMNS; column++)
            state[row][column] += factor * x[row] * y[column];
}

INNER_LOOP static void decay_rows(line *restrict state, const double *decay, int32_t rows)
{
    for (int32_t row = 0; row < rows; row++)
        for (int column = 0; column < TOKEN_COLUMNS; column++)
            state[row][column] *= decay[row];
}

static inline double dot(const double *x, const double *y)
{
    double sums[8] = {0};
    for (int first = 0; first < TOKEN_COLUMNS; first += 8)
#pragma GCC unroll 8
        for (int i = 0; i < 8; i++)
            sums[i] += x[first + i] * y[first + i];
    return sums[0] + sums[1] + sums[2] + sums[3] + sums[4] + sums[5] + sums[6] + sums[7];
}

/* to += factor S y */
INNER_LOOP static void add_row_dots(double *to, double factor, line *state, const double *y,
                                    int32_t rows)
{
    for (int32_t row = 0; row < rows; row++)
        to[row] += factor * dot(state[row], y);
}

static double bonus_weight(const struct token *token, int32_t rows)
{
    double weight = 0;
    for (int32_t row = 0; row < rows; row++)
        weight += token->q[row] * token->bonus[row] * token->steps[0].k[row];
    return weight;
}

/* From states[0]. Returns the state after the token. */
static line *run_token(const struct advance *advance, struct trace *trace)
{
    const struct op_descriptor *op = op_describe(advance->shape.kind);
    const struct token *token = &trace->token;
    const int32_t rows = advance->shape.key_dim;
    line *state = memcpy(trace->states[1], trace->states[0], rows * sizeof(line));
    decay_rows(state, token->decay, rows);
    for (int32_t i = 0; i < advance->options.householders; i++) {
        const struct token_step *step = &token->steps[i];
        state = memcpy(trace->states[2 + i], state, rows * sizeof(line));
        memcpy(trace->found[i], step->v, sizeof(line));
        if (op->delta && !op->rank_two)
            add_read(trace->found[i], -1, state, step->k, rows);
        add_outer(state, step->beta, step->k, trace->found[i], rows);
    }
    if (op->rank_two) {
        add_read(memset(trace->found[1], 0, sizeof(line)), 1, trace->states[0], token->a, rows);
        add_outer(state, 1, token->b, trace->found[1], rows);
    }
    const double own = op->reads_first ? bonus_weight(token, rows) : 0;
    for (int column = 0; column < TOKEN_COLUMNS; column++)
        trace->read[column] = own * token->steps[0].v[column];
    add_read(trace->read, 1, op->reads_first ? trace->states[0] : state, token->q, rows);
    return state;
}

static void undo_step(const struct advance *advance, const struct trace *trace, int32_t i,
                      line *d_state, struct token_step *d)
{
    const struct op_descriptor *op = op_describe(advance->shape.kind);
    const struct token_step *step = &trace->token.steps[i];
    const int32_t rows = advance->shape.key_dim;
    line d_written = {0};
    add_read(d_written, 1, d_state, step->k, rows);
    add_row_dots(d->k, step->beta, d_state, trace->found[i], rows);
    d->beta = dot(d_written, trace->found[i]);
    for (int column = 0; column < TOKEN_COLUMNS; column++)
        d->v[column] = step->beta * d_written[column];
    if (op->delta && !op->rank_two) {
        add_row_dots(d->k, -1, trace->states[1 + i], d->v, rows);
        add_outer(d_state, -1, step->k, d->v, rows);
    }
}

/* Moves `d_state` to before the token, and fills in `d`, whose `decay` is that of its logarithm. */
static void undo_token(const struct advance *advance, const struct trace *trace,
                       const double *d_output, line *d_state, struct token *d)
{
    const struct op_descriptor *op = op_describe(advance->shape.kind);
    const struct token *token = &trace->token;
    const int32_t rows = advance->shape.key_dim;
    const int32_t steps = advance->options.householders;
    line d_read;
    line d_recalled = {0};
    for (int column = 0; column < TOKEN_COLUMNS; column++) {
        d->gain[column] =
            d_output[column] * (advance->options.scale * trace->read[column] + token->skip[column]);
        d->skip[column] = d_output[column] * token->gain[column];
        d_read[column] = advance->options.scale * d->skip[column];
    }
    add_row_dots(d->q, 1, trace->states[op->reads_first ? 0 : 1 + steps], d_read, rows);
    if (!op->reads_first)
        add_outer(d_state, 1, token->q, d_read, rows);
    if (op->rank_two) {
        add_read(d_recalled, 1, d_state, token->b, rows);
        add_row_dots(d->b, 1, d_state, trace->found[1], rows);
        add_row_dots(d->a, 1, trace->states[0], d_recalled, rows);
    }
    for (int32_t i = steps - 1; i >= 0; i--)
        undo_step(advance, trace, i, d_state, &d->steps[i]);
    for (int32_t row = 0; row < rows; row++)
        d->decay[row] = dot(d_state[row], trace->states[1][row]);
    decay_rows(d_state, token->decay, rows);
    if (op->rank_two)
        add_outer(d_state, 1, token->a, d_recalled, rows);
    if (!op->reads_first)
        return;
    add_outer(d_state, 1, token->q, d_read, rows);
    const double weight = bonus_weight(token, rows);
    const double d_weight = dot(d_read, token->steps[0].v);
    for (int column = 0; column < TOKEN_COLUMNS; column++)
        d->steps[0].v[column] += weight * d_read[column];
    for (int32_t row = 0; row < rows; row++) {
        d->q[row] += d_weight * token->bonus[row] * token->steps[0].k[row];
        d->steps[0].k[row] += d_weight * token->bonus[row] * token->q[row];
        d->bonus[row] = d_weight * token->q[row] * token->steps[0].k[row];
    }
}

/* Traces `count` tokens from the one at `first`, and returns the state after them. */
static line *run_tokens(const struct token_source *source, struct trace *traces, line *state,
                        int32_t first, int32_t count)
{
    for (int32_t i = 0; i < count; i++) {
        traces[i].states[0] = state;
        token_load(source, first + i, &traces[i].token);
        state = run_token(source->advance, &traces[i]);
    }
    return state;
}

/* `earlier` has the head's gradients as they were at the last call, and is brought up to date. */
static void note_terms(const struct reference_gradients *gradients, int32_t head, double *earlier,
                       bool counts)
{
    for (int input = 0; input < OP_INPUT_COUNT; input++)
        if (gradients->term_squares[input]) {
            const double term = gradients->d_inputs[input][head] - earlier[input];
            gradients->term_squares[input][head] += counts ? term * term : 0;
            earlier[input] += term;
        }
}

static void run_strip(const struct token_source *source,
                      const struct reference_gradients *gradients)
{
    const struct advance *advance = source->advance;
    const int32_t rows = advance->shape.key_dim;
    const int64_t width = advance->shape.value_dim;
    const int32_t first = advance->cu_seqlens[source->sequence];
    const int32_t length = advance->cu_seqlens[source->sequence + 1] - first;
    const int64_t corner =
        (source->sequence * advance->shape.value_heads + source->head) * rows * width +
        source->first_column;
    const size_t column_bytes = source->columns * sizeof(double);
    line *kept = allocate((length / KEPT_EVERY + 1) * (size_t)rows * sizeof(line));
    line *d_state = allocate((1 + KEPT_EVERY * MOST_STATES) * (size_t)rows * sizeof(line));
    struct trace *traces = allocate(KEPT_EVERY * sizeof *traces);
    for (int64_t i = 0; i < KEPT_EVERY * MOST_STATES; i++)
        traces[i / MOST_STATES].states[i % MOST_STATES] = d_state + (1 + i) * rows;
    for (int32_t row = 0; row < rows; row++) {
        memcpy(kept[row], gradients->initial + corner + row * width, column_bytes);
        memcpy(d_state[row], gradients->d_states + corner + row * width, column_bytes);
    }

    double earlier[OP_INPUT_COUNT] = {0};
    note_terms(gradients, source->head, earlier, false);
    int32_t done = 0;
    for (line *state = kept; done + KEPT_EVERY < length; done += KEPT_EVERY, state += rows)
        memcpy(state + rows, run_tokens(source, traces, state, first + done, KEPT_EVERY),
               rows * sizeof(line));
    for (; done >= 0; done -= KEPT_EVERY) {
        const int32_t count = length - done < KEPT_EVERY ? length - done : KEPT_EVERY;
        run_tokens(source, traces, kept + (int64_t)done / KEPT_EVERY * rows, first + done, count);
        for (int32_t i = count - 1; i >= 0; i--) {
            const int64_t index = first + done + i;
            struct token d = {0};
            line d_output = {0};
            memcpy(d_output,
                   gradients->d_outputs +
                       (index * advance->shape.value_heads + source->head) * width +
                       source->first_column,
                   column_bytes);
            undo_token(advance, &traces[i], d_output, d_state, &d);
            token_add_gradients(source, index, &d, gradients->d_inputs);
        }
        if (done % ADVANCE_CHUNK_TOKENS == 0)
            note_terms(gradients, source->head, earlier, true);
    }
    for (int32_t row = 0; row < rows; row++)
        memcpy(gradients->d_states + corner + row * width, d_state[row], column_bytes);
    free(kept);
    free(d_state);
    free(traces);
}

/* No two key heads add to the same element. */
static void run_key_head(const void *context, int64_t key_head)
{
    const struct job *job = context;
    const struct op_shape *shape = &job->advance->shape;
    const int32_t group = shape->value_heads / shape->key_heads;
    struct token_source source = {job->advance};
    for (source.sequence = 0; source.sequence < job->advance->sequences; source.sequence++)
        for (source.head = (int32_t)key_head * group; source.head < (key_head + 1) * group;
             source.head++)
            for (source.first_column = 0; source.first_column < shape->value_dim;
                 source.first_column += TOKEN_COLUMNS) {
                const int32_t left = shape->value_dim - source.first_column;
                source.columns = left < TOKEN_COLUMNS ? left : TOKEN_COLUMNS;
                run_strip(&source, job->gradients);
            }
}

size_t reference_input_elements(const struct advance *advance, enum op_input input)
{
    const struct op_tensor_spec *spec = op_tensor(advance->shape.kind, input);
    const struct tensor whole = op_is_parameter(spec) && advance->inputs[input].token_stride > 0
                                    ? op_expect_wide(spec, &advance->shape, advance->sequences)
                                    : op_expect(spec, &advance->shape, advance->tokens);
    return tensor_elements(&whole);
}

void reference_backward(const struct advance *advance, const struct reference_gradients *gradients)
{
    parallel_for(advance->shape.key_heads, run_key_head, &(struct job){advance, gradients});
}

/* Finding the rows of call.h's recurrence, reading their terms and writing their gradients. */
#ifndef KERNELS_BACKWARD_ROWS_H
#define KERNELS_BACKWARD_ROWS_H

#include "kernels/backward/quad.h"

/*
 * Sequences are cut into *pieces* of `size` rows: strips or chunks. Each sequence has room for its
 * worst case, so a piece's number follows from cu_seqlens without a sum, and a few pieces are
 * empty.
 */
#define PIECES_BEFORE(rows, sequences, size)                                                       \
    (((int64_t)(rows) + (int64_t)(sequences) * ((size)-1)) / (size))

/* Some rows of a sequence. Rows are counted over all the packed tokens. */
struct piece {
    int32_t sequence;
    int32_t first;
    int32_t count;
};

PORTABLE struct piece whole_sequence(const struct backward_call *call, int32_t sequence,
                                     int32_t steps)
{
    const int32_t first = call->cu_seqlens[sequence] * steps;
    const struct piece all = {sequence, first, call->cu_seqlens[sequence + 1] * steps - first};
    return all;
}

PORTABLE int32_t first_piece(const struct backward_call *call, int32_t sequence, int32_t steps,
                             int32_t size)
{
    return (int32_t)PIECES_BEFORE(call->cu_seqlens[sequence] * steps, sequence, size);
}

PORTABLE struct piece find_piece(const struct backward_call *call, int32_t number, int32_t steps,
                                 int32_t size)
{
    int32_t low = 0;
    for (int32_t high = call->sequences; high - low > 1;) {
        const int32_t middle = low + (high - low) / 2;
        if (first_piece(call, middle, steps, size) <= number)
            low = middle;
        else
            high = middle;
    }
    struct piece piece = whole_sequence(call, low, steps);
    const int32_t passed = (number - first_piece(call, low, steps, size)) * size;
    const int32_t left = piece.count - passed;
    piece.first += passed;
    piece.count = left < 0 ? 0 : left < size ? left : size;
    return piece;
}

struct row {
    int32_t token;
    const struct step_views *views;
};

PORTABLE struct row row_at(const struct backward_call *call, uint32_t index)
{
    const uint32_t token = call->steps == 3 ? index / 3 : index >> call->steps / 2;
    const struct row row = {(int32_t)token, &call->step[index - token * call->steps]};
    return row;
}

PORTABLE int64_t factors_index(const struct backward_call *call, int32_t row, int32_t head)
{
    return (int64_t)row * call->shape.value_heads + head;
}

PORTABLE struct factor_gradients *factor_gradients_at(const struct backward_call *call, int32_t row,
                                                      int32_t head, int32_t part)
{
    return call->d_factors + factors_index(call, row, head) +
           part * factors_index(call, call->tokens * call->steps, 0);
}

PORTABLE struct factor_gradients sum_parts(const struct backward_call *call, int32_t row,
                                           int32_t head, int32_t parts)
{
    struct factor_gradients sum = {0, 0};
    for (int32_t part = 0; part < parts; part++) {
        const struct factor_gradients share = *factor_gradients_at(call, row, head, part);
        sum.g += share.g;
        sum.beta += share.beta;
    }
    return sum;
}

/* Whether the fp32 kernels do a head again. Heads whose gradients are summed go together. */
PORTABLE bool is_redone(const struct backward_call *call, int32_t sequence, int32_t head)
{
    const int32_t first = sequence * call->shape.value_heads + head - head % call->summed_heads;
    bool redone = false;
    for (int32_t i = 0; call->too_hard && i < call->summed_heads; i++)
        redone |= call->too_hard[first + i];
    return redone;
}

/* Into the caller's states and their gradients. */
PORTABLE int64_t state_index(const struct backward_call *call, int32_t sequence, int32_t head,
                             int32_t channel, int32_t column)
{
    const struct op_shape *shape = &call->shape;
    const int64_t matrix = (int64_t)sequence * shape->value_heads + head;
    return matrix * shape->key_dim * shape->value_dim + (call->v_first
                                                             ? column * shape->key_dim + channel
                                                             : channel * shape->value_dim + column);
}

/*
 * A column of the state before an fp32 chunk or, `backwards`, of the gradient of the one after it.
 */
PORTABLE float *exact_column(const struct backward_call *call, int32_t chunk, int32_t head,
                             bool backwards, int32_t column)
{
    const int64_t matrix = ((int64_t)chunk * call->shape.value_heads + head) * 2 + backwards;
    return call->exact_states +
           (matrix * call->shape.value_dim + column) * call->parts * PART_CHANNELS;
}

/*
 * For the functions below, `plain` is a constant: whether the call is known to be so. The compiler
 * then leaves out the code for other views.
 */
PORTABLE struct view plain_view(const struct view *view, bool plain)
{
    struct view known = *view;
    known.dtype = plain ? (uint8_t)RECURD_BF16 : known.dtype;
    known.has_quads |= plain;
    return known;
}

/* Gates keep their type. */
PORTABLE struct view plain_gates(const struct view *view, bool plain)
{
    struct view known = *view;
    known.has_quads |= plain;
    return known;
}

/* Four channels of a row. b is beta times `key`. */
struct terms {
    struct quad q, a, key, g;
    float beta;
};

struct stored_terms {
    struct stored_quad q, a, b, g;
    struct row_factors factors;
};

struct term_views {
    struct view q, a, b, g;
};

PORTABLE struct term_views term_views_of(const struct step_views *views, bool plain)
{
    const struct term_views known = {plain_view(&views->q, plain), plain_view(&views->a, plain),
                                     plain_view(&views->b, plain), plain_gates(&views->g, plain)};
    return known;
}

PORTABLE struct stored_terms fetch_terms(const struct backward_call *call, bool plain,
                                         int32_t index, int32_t head, int32_t key_head,
                                         int32_t channel)
{
    const struct row row = row_at(call, index);
    const struct term_views from = term_views_of(row.views, plain);
    const struct stored_terms stored = {quad_fetch(&from.q, row.token, key_head, channel),
                                        quad_fetch(&from.a, row.token, key_head, channel),
                                        quad_fetch(&from.b, row.token, key_head, channel),
                                        quad_fetch(&from.g, row.token, head, channel),
                                        call->factors[factors_index(call, index, head)]};
    return stored;
}

PORTABLE struct terms widen_terms(const struct backward_call *call, bool plain, int32_t index,
                                  const struct stored_terms *stored)
{
    const struct term_views from = term_views_of(row_at(call, index).views, plain);
    struct terms terms;
    terms.q = quad_scaled(quad_widen(&from.q, stored->q), stored->factors.q);
    terms.key = quad_scaled(quad_widen(&from.b, stored->b), stored->factors.key);
    terms.a = call->tied ? quad_scaled(terms.key, -1) : quad_widen(&from.a, stored->a);
    terms.g = call->channel_gates ? quad_widen(&from.g, stored->g) : quad_of(stored->factors.g);
    terms.beta = stored->factors.beta;
    return terms;
}

PORTABLE struct terms load_terms(const struct backward_call *call, int32_t index, int32_t head,
                                 int32_t channel)
{
    const struct stored_terms stored =
        fetch_terms(call, false, index, head, head / call->group, channel);
    return widen_terms(call, false, index, &stored);
}

/* RWKV-6's u. */
PORTABLE struct quad load_bonus(const struct backward_call *call, int32_t sequence, int32_t head,
                                int32_t channel)
{
    return quad_load(&call->inputs[OP_BONUS], sequence, head, channel);
}

struct term_gradients {
    struct quad q, a, b, g;
};

/* The first of every `summed_heads` heads begins their sum. */
PORTABLE void store_summand(const struct view *sums, int32_t summed_heads, int32_t token,
                            int32_t head, int32_t channel, struct quad x)
{
    if (head % summed_heads > 0)
        x = quad_fma(quad_load(sums, token, head / summed_heads, channel), quad_of(1), x);
    quad_store(sums, token, head / summed_heads, channel, x);
}

/*
 * Returns these channels' share of the gradients that the whole head has one of. `summed_heads` is
 * the call's, and a constant where it is known.
 */
PORTABLE struct factor_gradients store_gradients(const struct backward_call *call, bool plain,
                                                 int32_t summed_heads, int32_t index, int32_t head,
                                                 int32_t channel, const struct terms *terms,
                                                 const struct term_gradients *d)
{
    const struct row row = row_at(call, index);
    const struct term_views to = {
        plain_view(&row.views->d_q, plain), plain_view(&row.views->d_a, plain),
        plain_view(&row.views->d_b, plain), plain_gates(&row.views->d_g, plain)};
    struct quad d_key = quad_scaled(d->b, terms->beta);
    if (call->tied)
        d_key = quad_fma(d->a, quad_of(-1), d_key);
    else if (call->delta)
        quad_store(&to.a, row.token, head, channel, d->a);
    store_summand(&to.q, summed_heads, row.token, head, channel,
                  quad_scaled(d->q, call->options.scale));
    store_summand(&to.b, summed_heads, row.token, head, channel, d_key);
    quad_store(&to.g, row.token, head, channel, d->g);
    const struct factor_gradients share = {quad_sum(d->g), quad_dot(terms->key, d->b)};
    return share;
}

/*
 * For the fp32 kernels: a channel of a row, with both reads moved before the decay. With S the
 * state before the row and G the gradient of the one after it, the row then does
 *
 *   e = v + S'a;    S = decay S + b e';    and backwards    G = decay G + a de' + q do'
 */
struct __attribute__((aligned(16))) exact_channel {
    float q, a, b, decay;
};

PORTABLE struct exact_channel exact_channel_of(const struct backward_call *call,
                                               const struct terms *terms, int i)
{
    const float decay = expf(terms->g.at[i]);
    const struct exact_channel channel = {terms->q.at[i] * (call->early_q ? 1 : decay),
                                          terms->a.at[i] * (call->early_a ? 1 : decay),
                                          terms->key.at[i] * terms->beta, decay};
    return channel;
}

/* A scan applies a mild gate as S + expm1(g) S, so that the rounding of e^g does not compound. */
struct split_decay {
    float whole, rest;
};

PORTABLE struct split_decay split_decay_of(float g)
{
    const bool mild = g > -0.5F;
    const struct split_decay decay = {mild ? 1.0F : 0.0F, mild ? expm1f(g) : expf(g)};
    return decay;
}

/* Sums over a channel's columns, from which all its gradients follow. */
struct __attribute__((aligned(16))) channel_sums {
    float s_do, s_de, g_e, s_g;
};

/* `sums` are those of four channels, and `e_do` is the row's e . do. */
PORTABLE struct factor_gradients store_exact_gradients(const struct backward_call *call,
                                                       int32_t index, int32_t head, int32_t channel,
                                                       const struct channel_sums *sums, float e_do)
{
    const struct terms terms = load_terms(call, index, head, channel);
    struct term_gradients d;
    for (int i = 0; i < 4; i++) {
        const float decay = expf(terms.g.at[i]);
        const float late_q = call->early_q ? 0 : terms.q.at[i];
        const float late_a = call->early_a ? 0 : terms.a.at[i];
        d.q.at[i] = call->early_q ? sums[i].s_do
                                  : decay * sums[i].s_do + terms.beta * terms.key.at[i] * e_do;
        d.a.at[i] = call->early_a ? sums[i].s_de : decay * sums[i].s_de;
        d.b.at[i] = sums[i].g_e + late_q * e_do;
        d.g.at[i] = decay * (sums[i].s_g + late_q * sums[i].s_do + late_a * sums[i].s_de);
    }
    return store_gradients(call, false, call->summed_heads, index, head, channel, &terms, &d);
}

#endif

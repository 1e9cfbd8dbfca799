/* The stages before the scans: from an operator's inputs to the terms of call.h's recurrence. */
#ifndef KERNELS_BACKWARD_SET_UP_H
#define KERNELS_BACKWARD_SET_UP_H

#include "kernels/backward/fused.h"
#include "kernels/backward/rows.h"

#define FOR_TOKENS(token, strip)                                                                   \
    for (int32_t token = (strip).first; (token) < (strip).first + (strip).count; (token)++)

PORTABLE bool is_past_sequences(const struct backward_call *call, int32_t token)
{
    return call->sequences == 0 || token >= call->cu_seqlens[call->sequences];
}

/* STAGE_CLEAR: a token of no sequence has zero gradients. */
PORTABLE void clear_token(const struct backward_call *call, int32_t token)
{
    if (!is_past_sequences(call, token))
        return;
    for (int input = 0; input < OP_CONV_WEIGHT; input++)
        if (!call->strip_sums[input].data)
            FOR_SHARE (i, call->d_inputs[input].token_stride)
                view_set(&call->d_inputs[input], token, i / call->d_inputs[input].width,
                         i % call->d_inputs[input].width, 0);
}

/* STAGE_NORMS, for one row and key head. */
PORTABLE void find_norms(const struct backward_call *call, bool plain, int32_t index,
                         int32_t key_head)
{
    const struct row row = row_at(call, index);
    const struct term_views from = term_views_of(row.views, plain);
    struct stored_quad stored[OWN_QUADS][2];
    float q_squares = 0;
    float key_squares = 0;
    FOR_OWN_QUADS (i, call->shape.key_dim) {
        stored[i][0] = quad_fetch(&from.q, row.token, key_head, own_channel(i));
        stored[i][1] = quad_fetch(&from.b, row.token, key_head, own_channel(i));
    }
    FOR_OWN_QUADS (i, call->shape.key_dim) {
        const struct quad q = quad_widen(&from.q, stored[i][0]);
        const struct quad key = quad_widen(&from.b, stored[i][1]);
        q_squares += quad_dot(q, q);
        key_squares += quad_dot(key, key);
    }
    q_squares = team_sum(q_squares);
    key_squares = team_sum(key_squares);
    FOR_SHARE (i, call->group) {
        struct row_factors *factors =
            &call->factors[factors_index(call, index, key_head * call->group + i)];
        factors->q = call->options.scale * inverse_length(q_squares);
        factors->key = inverse_length(key_squares);
    }
}

PORTABLE void find_factors(const struct backward_call *call, int32_t token, int32_t head)
{
    const struct op_options *options = &call->options;
    const float rate = view_get(&call->inputs[OP_RATE], 0, head, 0);
    const float x = call->channel_gates ? 0 : biased_gate(call, token, head);
    for (int32_t step = 0; step < call->steps; step++) {
        struct row_factors *factors =
            &call->factors[factors_index(call, token * call->steps + step, head)];
        const float beta = call->step_gate ? fused_step(options, x).value
                                           : fused_beta(call, token, step, head).value;
        factors->beta = beta;
        factors->g = step > 0          ? 0
                     : call->step_gate ? beta * rate
                     : options->gate_in_kernel
                         ? fused_gate(options, x, steepness_of(call, head)).value
                         : x + rate;
        if (!options->qk_l2norm) {
            factors->q = options->scale;
            factors->key = 1;
        }
    }
}

PORTABLE void find_channel_gates(const struct backward_call *call, struct piece strip, int32_t head)
{
    const float steepness = steepness_of(call, head);
    FOR_QUADS (channel, call->shape.key_dim) {
        const struct quad bias = quad_load(&call->inputs[OP_DT_BIAS], 0, head, channel);
        FOR_TOKENS (token, strip) {
            struct quad g = quad_load(&call->inputs[OP_G], token, head, channel);
            for (int i = 0; i < 4; i++)
                g.at[i] = fused_gate(&call->options, g.at[i] + bias.at[i], steepness).value;
            quad_store(&call->step[0].g, token, head, channel, g);
        }
    }
}

/* RWKV-7's a, b and k, from kk and the in-context rate. */
PORTABLE void expand_unit_keys(const struct backward_call *call, struct piece strip,
                               int32_t key_head)
{
    FOR_QUADS (channel, call->shape.key_dim) {
        const struct quad ka = quad_load(&call->inputs[OP_KA], 0, key_head, channel);
        FOR_TOKENS (token, strip) {
            const struct quad kk = quad_load(&call->inputs[OP_KK], token, key_head, channel);
            const struct quad rate = quad_load(&call->inputs[OP_A], token, key_head, channel);
            const struct quad k = quad_load(&call->inputs[OP_K], token, key_head, channel);
            quad_store(&call->step[0].a, token, key_head, channel, quad_scaled(kk, -1));
            quad_store(&call->step[0].b, token, key_head, channel, quad_product(kk, rate));
            quad_store(&call->step[1].b, token, key_head, channel,
                       quad_product(k, key_gain(rate, ka)));
        }
    }
}

/* Converts and pads a head's values, unless `to` is the tensor itself. `z` may be NULL. */
PORTABLE void copy_values(const struct view *to, int32_t head, const struct view *from,
                          int32_t from_head, const struct view *z, struct piece strip)
{
    if (!to->data || to->data == view_address(from, 0, from_head - head, 0))
        return;
    FOR_QUADS (column, to->width)
        FOR_TOKENS (token, strip) {
            struct quad x = quad_load(from, token, from_head, column);
            if (z) {
                const struct quad gate = quad_load(z, token, head, column);
                for (int i = 0; i < 4; i++)
                    x.at[i] *= sloped_silu(gate.at[i]).value;
            }
            quad_store(to, token, head, column, x);
        }
}

/* Which of a token's v a row has, as the number of its first head. */
PORTABLE int32_t first_value_head(const struct backward_call *call, int32_t step)
{
    return call->tied ? step * call->shape.value_heads : 0;
}

/* STAGE_TERMS, for one strip and value head. */
PORTABLE void find_terms(const struct backward_call *call, int32_t number, int32_t head)
{
    const struct piece strip = find_piece(call, number, 1, STRIP_TOKENS);
    const struct view *z = &call->inputs[OP_Z];
    FOR_SHARE (i, strip.count)
        find_factors(call, strip.first + i, head);
    if (call->channel_gates && call->options.gate_in_kernel)
        find_channel_gates(call, strip, head);
    if (call->inputs[OP_KK].data && head % call->group == 0)
        expand_unit_keys(call, strip, head / call->group);
    for (int32_t step = 0; step < call->steps; step++)
        copy_values(&call->step[step].v, head, &call->inputs[OP_V],
                    first_value_head(call, step) + head, NULL, strip);
    copy_values(&call->step[call->steps - 1].d_output, head, &call->d_output, head,
                z->data ? z : NULL, strip);
}

#endif

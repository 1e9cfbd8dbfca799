/*
 * The stages behind the chunks: from the gradients of the rows' terms to those of an operator's
 * inputs. A parameter's gradient is summed over each strip, and then over the strips in their
 * order. Where a term's gradient lies in the place of an input's, a rule works in place.
 */
#ifndef KERNELS_BACKWARD_CHAIN_RULES_H
#define KERNELS_BACKWARD_CHAIN_RULES_H

#include "kernels/backward/set_up.h"

/* An item of STAGE_HEAD_GRADIENTS. */
struct head_strip {
    const struct backward_call *call;
    struct piece strip;
    int32_t number;
    int32_t head, key_head;
    int32_t parts; /* that the head has in `d_factors` */
};

/* For a parameter with one element for each head. Every member has a share of the sum. */
PORTABLE void store_head_sum(const struct head_strip *item, enum op_input parameter, float share)
{
    const float sum = team_sum(share);
    if (TEAM_MEMBER == 0)
        view_set(&item->call->strip_sums[parameter], item->number, item->head, 0, sum);
}

PORTABLE void chain_betas(const struct head_strip *item)
{
    const struct backward_call *call = item->call;
    FOR_SHARE (i, item->strip.count)
        for (int32_t step = 0; step < call->steps; step++) {
            const int32_t token = item->strip.first + i;
            const float d_beta =
                sum_parts(call, token * call->steps + step, item->head, item->parts).beta;
            view_set(&call->d_inputs[OP_BETA], token, step * call->shape.value_heads + item->head,
                     0, d_beta * fused_beta(call, token, step, item->head).slope);
        }
}

PORTABLE void chain_head_gates(const struct head_strip *item)
{
    const struct backward_call *call = item->call;
    const struct op_options *options = &call->options;
    float d_rate = 0;
    float d_steepness = 0;
    float d_bias = 0;
    FOR_SHARE (i, item->strip.count) {
        const int32_t token = item->strip.first + i;
        const struct factor_gradients d =
            sum_parts(call, token * call->steps, item->head, item->parts);
        const float x = biased_gate(call, token, item->head);
        float d_x = d.g;
        if (call->step_gate) {
            const struct sloped step = fused_step(options, x);
            d_x = (d.beta + d.g * view_get(&call->inputs[OP_RATE], 0, item->head, 0)) * step.slope;
            d_rate += d.g * step.value;
            d_bias += d_x;
        } else if (options->gate_in_kernel) {
            const struct sloped gate = fused_gate(options, x, steepness_of(call, item->head));
            d_x *= gate.slope;
            d_steepness += d.g * slope_in_steepness(options, x, gate);
            d_bias += d_x;
        } else {
            d_rate += d.g;
        }
        view_set(&call->d_inputs[OP_G], token, item->head, 0, d_x);
    }
    store_head_sum(item, OP_RATE, d_rate);
    store_head_sum(item, OP_A_LOG, d_steepness);
    store_head_sum(item, OP_DT_BIAS, d_bias);
}

/* Without gate_in_kernel, the kernels have written g's gradient themselves. */
PORTABLE void chain_channel_gates(const struct head_strip *item)
{
    const struct backward_call *call = item->call;
    const float steepness = steepness_of(call, item->head);
    float d_steepness = 0;
    FOR_QUADS (channel, call->shape.key_dim) {
        const struct quad bias = quad_load(&call->inputs[OP_DT_BIAS], 0, item->head, channel);
        struct quad d_bias = quad_of(0);
        if (call->options.gate_in_kernel)
            FOR_TOKENS (token, item->strip) {
                const struct stored_quad stored =
                    quad_fetch(&call->inputs[OP_G], token, item->head, channel);
                struct quad d = quad_load(&call->step[0].d_g, token, item->head, channel);
                const struct quad raw = quad_widen(&call->inputs[OP_G], stored);
                for (int i = 0; i < 4; i++) {
                    const float x = raw.at[i] + bias.at[i];
                    const struct sloped gate = fused_gate(&call->options, x, steepness);
                    d_steepness += d.at[i] * slope_in_steepness(&call->options, x, gate);
                    d.at[i] *= gate.slope;
                    d_bias.at[i] += d.at[i];
                }
                quad_store(&call->d_inputs[OP_G], token, item->head, channel, d);
            }
        quad_store(&call->strip_sums[OP_DT_BIAS], item->number, item->head, channel, d_bias);
    }
    store_head_sum(item, OP_A_LOG, d_steepness);
}

PORTABLE void add_to_quad(const struct view *view, int32_t token, int32_t head, int32_t first,
                          struct quad a, struct quad b)
{
    quad_store(view, token, head, first, quad_fma(a, b, quad_load(view, token, head, first)));
}

/* RWKV-6 adds scale (q . u k) v to its output. This is the gradient of one token's q . u k. */
PORTABLE float bonus_weight_gradient(const struct head_strip *item, int32_t token)
{
    const struct backward_call *call = item->call;
    float share = 0;
    FOR_QUADS (column, call->shape.value_dim) {
        const struct stored_quad v = quad_fetch(&call->inputs[OP_V], token, item->head, column);
        share += quad_dot(quad_load(&call->d_output, token, item->head, column),
                          quad_widen(&call->inputs[OP_V], v));
    }
    return call->options.scale * team_sum(share);
}

/* That term's effect on the gradients of u, and of one token's q, k and v. */
PORTABLE void add_bonus(const struct head_strip *item, int32_t token, struct quad *d_u)
{
    const struct backward_call *call = item->call;
    const struct step_views *row = &call->step[0];
    const int32_t head = item->head;
    const float d_weight = bonus_weight_gradient(item, token);
    float weight = 0;
    FOR_OWN_QUADS (i, call->shape.key_dim) {
        const int32_t channel = own_channel(i);
        const struct stored_quad stored = quad_fetch(&row->q, token, item->key_head, channel);
        const struct quad k = quad_load(&row->b, token, item->key_head, channel);
        const struct quad q = quad_widen(&row->q, stored);
        d_u[i] = quad_fma(quad_product(q, k), quad_of(d_weight), d_u[i]);
        if (call->bonus_added)
            continue;
        const struct quad u = load_bonus(call, item->strip.sequence, head, channel);
        weight += quad_dot(quad_product(q, k), u);
        add_to_quad(&row->d_q, token, head, channel, quad_scaled(u, d_weight), k);
        add_to_quad(&row->d_b, token, head, channel, quad_scaled(u, d_weight), q);
    }
    if (call->bonus_added)
        return;
    weight = call->options.scale * team_sum(weight);
    FOR_QUADS (column, call->shape.value_dim)
        add_to_quad(&row->d_e, token, head, column, quad_of(weight),
                    quad_load(&call->d_output, token, head, column));
}

PORTABLE void chain_bonus(const struct head_strip *item)
{
    struct quad d_u[OWN_QUADS] = {{{0}}};
    FOR_TOKENS (token, item->strip)
        add_bonus(item, token, d_u);
    FOR_OWN_QUADS (i, item->call->shape.key_dim)
        quad_store(&item->call->strip_sums[OP_BONUS], item->number, item->head, own_channel(i),
                   d_u[i]);
}

/* Turns the gradients of RWKV-7's a, b and k into those of the rate, kk and k before its update. */
PORTABLE void chain_unit_keys(const struct head_strip *item)
{
    const struct backward_call *call = item->call;
    const int32_t head = item->head;
    const int32_t key_head = item->key_head;
    FOR_QUADS (channel, call->shape.key_dim) {
        const struct quad ka = quad_load(&call->inputs[OP_KA], 0, key_head, channel);
        struct quad d_ka = quad_of(0);
        FOR_TOKENS (token, item->strip) {
            const struct quad kk = quad_load(&call->inputs[OP_KK], token, key_head, channel);
            const struct quad rate = quad_load(&call->inputs[OP_A], token, key_head, channel);
            const struct quad d_a = quad_load(&call->step[0].d_a, token, head, channel);
            const struct quad d_b = quad_load(&call->step[0].d_b, token, head, channel);
            const struct quad d_k = quad_load(&call->step[1].d_b, token, head, channel);
            const struct quad d_gain =
                quad_product(d_k, quad_load(&call->inputs[OP_K], token, key_head, channel));
            for (int i = 0; i < 4; i++)
                d_ka.at[i] += d_gain.at[i] * (rate.at[i] - 1);
            quad_store(&call->step[0].d_a, token, head, channel,
                       quad_fma(d_gain, ka, quad_product(d_b, kk)));
            quad_store(&call->step[0].d_b, token, head, channel,
                       quad_fma(d_b, rate, quad_scaled(d_a, -1)));
            quad_store(&call->step[1].d_b, token, head, channel,
                       quad_product(d_k, key_gain(rate, ka)));
        }
        quad_store(&call->strip_sums[OP_KA], item->number, head, channel, d_ka);
    }
}

/* Mamba2 adds D x to its output, before z. */
PORTABLE void chain_skip(const struct head_strip *item)
{
    const struct backward_call *call = item->call;
    const struct view *given = &call->inputs[OP_SKIP];
    const int32_t head = item->head;
    float d_whole = 0;
    FOR_QUADS (column, call->shape.value_dim) {
        const struct quad skip = given->width > 1 ? quad_load(given, 0, head, column)
                                                  : quad_of(view_get(given, 0, head, 0));
        struct quad d_skip = quad_of(0);
        FOR_TOKENS (token, item->strip) {
            const struct quad d = quad_load(&call->step[0].d_output, token, head, column);
            d_skip = quad_fma(d, quad_load(&call->inputs[OP_V], token, head, column), d_skip);
            add_to_quad(&call->step[0].d_e, token, head, column, skip, d);
        }
        d_whole += quad_sum(d_skip);
        if (given->width > 1)
            quad_store(&call->strip_sums[OP_SKIP], item->number, head, column, d_skip);
    }
    if (given->width == 1)
        store_head_sum(item, OP_SKIP, d_whole);
}

/* Until now, the place of z's gradient has held the output without z. */
PORTABLE void chain_output_gates(const struct head_strip *item)
{
    const struct backward_call *call = item->call;
    FOR_QUADS (column, call->shape.value_dim)
        FOR_TOKENS (token, item->strip) {
            const struct quad z = quad_load(&call->inputs[OP_Z], token, item->head, column);
            struct quad d =
                quad_product(quad_load(&call->d_output, token, item->head, column),
                             quad_load(&call->d_inputs[OP_Z], token, item->head, column));
            for (int i = 0; i < 4; i++)
                d.at[i] *= sloped_silu(z.at[i]).slope;
            quad_store(&call->d_inputs[OP_Z], token, item->head, column, d);
        }
}

/* STAGE_HEAD_GRADIENTS, for one strip and value head. */
PORTABLE void chain_head(const struct backward_call *call, int32_t number, int32_t head)
{
    const struct piece strip = find_piece(call, number, 1, STRIP_TOKENS);
    const int32_t parts =
        is_redone(call, strip.sequence, head) ? call->parts : call->unsummed_parts;
    const struct head_strip item = {call, strip, number, head, head / call->group, parts};
    if (call->inputs[OP_BETA].data)
        chain_betas(&item);
    if (call->channel_gates)
        chain_channel_gates(&item);
    else
        chain_head_gates(&item);
    if (call->inputs[OP_BONUS].data)
        chain_bonus(&item);
    if (call->inputs[OP_KK].data)
        chain_unit_keys(&item);
    if (call->inputs[OP_SKIP].data)
        chain_skip(&item);
    if (call->inputs[OP_Z].data)
        chain_output_gates(&item);
    for (int32_t step = 0; step < call->steps; step++) {
        struct view d_v = call->d_inputs[OP_V];
        d_v.data = view_address(&d_v, 0, first_value_head(call, step), 0);
        if (call->step[step].v.data)
            copy_values(&d_v, head, &call->step[step].d_e, head, NULL, item.strip);
    }
}

/* Adds those after the first, four at a time so that their loads overlap. */
PORTABLE struct quad add_other_sums(const struct backward_call *call, const struct view *view,
                                    int32_t token, int32_t key_head, int32_t channel,
                                    struct quad sum)
{
    const int32_t count = call->sums_per_key_head;
    for (int32_t first = 1; first < count; first += 4) {
        struct stored_quad stored[4] = {{{0}}};
        for (int i = 0; i < 4; i++)
            if (first + i < count)
                stored[i] = quad_fetch(view, token, key_head * count + first + i, channel);
        for (int i = 0; i < 4; i++)
            if (first + i < count)
                sum = quad_fma(quad_widen(view, stored[i]), quad_of(1), sum);
    }
    return sum;
}

/* STAGE_KEY_GRADIENTS. Through an L2 norm with the factor r, d becomes r (d - r^2 (x . d) x). */
PORTABLE void chain_key(const struct backward_call *call, bool plain, const struct key_tensor *key,
                        int32_t token, int32_t key_head)
{
    const struct view input = plain_view(&key->input, plain);
    const struct view sums = plain_view(&key->sums, plain);
    const struct view gradient = plain_view(&key->gradient, plain);
    struct stored_quad stored[OWN_QUADS][2];
    struct quad x[OWN_QUADS];
    struct quad d[OWN_QUADS];
    float squares = 0;
    float along = 0;
    if (is_past_sequences(call, token))
        return;
    FOR_OWN_QUADS (i, call->shape.key_dim) {
        stored[i][0] = quad_fetch(&input, token, key_head, own_channel(i));
        stored[i][1] = quad_fetch(&sums, token, key_head * call->sums_per_key_head, own_channel(i));
    }
    FOR_OWN_QUADS (i, call->shape.key_dim) {
        x[i] = quad_widen(&input, stored[i][0]);
        d[i] = add_other_sums(call, &sums, token, key_head, own_channel(i),
                              quad_widen(&sums, stored[i][1]));
        squares += quad_dot(x[i], x[i]);
        along += quad_dot(x[i], d[i]);
    }
    const float r = input.data ? inverse_length(team_sum(squares)) : 1;
    const float radial = input.data ? -r * r * team_sum(along) : 0;
    FOR_OWN_QUADS (i, call->shape.key_dim)
        quad_store(&gradient, token, key_head, own_channel(i),
                   quad_scaled(quad_fma(x[i], quad_of(radial), d[i]), r));
}

/* STAGE_PARAMETER_GRADIENTS, for one of the elements of all the parameters. */
PORTABLE void sum_parameter(const struct backward_call *call, int64_t element)
{
    int input = 0;
    for (; element >= call->parameter_elements[input]; input++)
        element -= call->parameter_elements[input];
    const struct view *sums = &call->strip_sums[input];
    const int32_t group = input == OP_KA ? call->group : 1;
    const int32_t heads = call->shape.value_heads / group;
    const int32_t index = (int32_t)(element % sums->width);
    const int32_t head = (int32_t)(element / sums->width % heads);
    const int32_t sequence = (int32_t)(element / sums->width / heads);
    const bool per_sequence = call->inputs[input].token_stride > 0;
    const int32_t first = per_sequence ? first_piece(call, sequence, 1, STRIP_TOKENS) : 0;
    const int32_t end =
        per_sequence ? first_piece(call, sequence + 1, 1, STRIP_TOKENS) : call->strips;
    double share = 0;
    FOR_SHARE (i, end - first)
        for (int32_t member = 0; member < group; member++)
            share += view_get(sums, first + i, head * group + member, index);
    const float sum = team_sum((float)share);
    if (TEAM_MEMBER == 0)
        view_set(&call->d_inputs[input], sequence, head, index, sum);
}

/* One of backward_stage_items(), by a whole team. */
PORTABLE void run_stage_item(const struct backward_call *call, bool plain,
                             enum backward_stage stage, uint32_t item)
{
    const bool by_key_head = stage == STAGE_NORMS || stage == STAGE_KEY_GRADIENTS;
    const uint32_t heads = by_key_head ? call->shape.key_heads : call->shape.value_heads;
    const uint32_t outer = item / heads;
    const int32_t head = (int32_t)(item % heads);
    if (stage == STAGE_CLEAR)
        clear_token(call, (int32_t)item);
    else if (stage == STAGE_NORMS)
        find_norms(call, plain, (int32_t)outer, head);
    else if (stage == STAGE_TERMS)
        find_terms(call, (int32_t)outer, head);
    else if (stage == STAGE_HEAD_GRADIENTS)
        chain_head(call, (int32_t)outer, head);
    else if (stage == STAGE_KEY_GRADIENTS)
        chain_key(call, plain, &call->keys[outer % call->key_count],
                  (int32_t)(outer / call->key_count), head);
    else
        sum_parameter(call, item);
}

#endif

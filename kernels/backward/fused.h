/* The elementwise steps that operators fuse, each with its slope. */
#ifndef KERNELS_BACKWARD_FUSED_H
#define KERNELS_BACKWARD_FUSED_H

#include "kernels/backward/quad.h"

struct sloped {
    float value, slope;
};

PORTABLE struct sloped sloped_input(float x)
{
    const struct sloped same = {x, 1};
    return same;
}

PORTABLE struct sloped sloped_times(struct sloped x, float factor)
{
    const struct sloped product = {x.value * factor, x.slope * factor};
    return product;
}

PORTABLE struct sloped sloped_sigmoid(float x)
{
    const float small = expf(-fabsf(x));
    const float upper = 1 / (1 + small);
    const struct sloped y = {x < 0 ? small * upper : upper, small * upper * upper};
    return y;
}

PORTABLE struct sloped sloped_softplus(float x)
{
    const struct sloped y = {(x < 0 ? 0 : x) + log1pf(expf(-fabsf(x))), sloped_sigmoid(x).value};
    return y;
}

PORTABLE struct sloped sloped_silu(float x)
{
    const struct sloped s = sloped_sigmoid(x);
    const struct sloped y = {x * s.value, s.value + x * s.slope};
    return y;
}

PORTABLE float inverse_length(float squares)
{
    return 1 / sqrtf(squares + 1e-6F);
}

/* With gate_in_kernel. `x` includes dt_bias, and `steepness` is exp(A_log). */
PORTABLE struct sloped fused_gate(const struct op_options *options, float x, float steepness)
{
    if (options->lower_bound == 0)
        return sloped_times(sloped_softplus(x), -steepness);
    struct sloped gate = sloped_times(sloped_sigmoid(steepness * x), options->lower_bound);
    gate.slope *= steepness;
    return gate;
}

/* The same gate's slope in A_log. */
PORTABLE float slope_in_steepness(const struct op_options *options, float x, struct sloped gate)
{
    return options->lower_bound == 0 ? gate.value : gate.slope * x;
}

PORTABLE float steepness_of(const struct backward_call *call, int32_t head)
{
    return expf(view_get(&call->inputs[OP_A_LOG], 0, head, 0));
}

/* g or dt, with its bias if it takes one, where a head has one gate. */
PORTABLE float biased_gate(const struct backward_call *call, int32_t token, int32_t head)
{
    const bool takes_bias = call->options.gate_in_kernel || call->step_gate;
    return view_get(&call->inputs[OP_G], token, head, 0) +
           (takes_bias ? view_get(&call->inputs[OP_DT_BIAS], 0, head, 0) : 0);
}

/* Mamba2's step. */
PORTABLE struct sloped fused_step(const struct op_options *options, float x)
{
    struct sloped step = options->dt_softplus ? sloped_softplus(x) : sloped_input(x);
    if (step.value < options->dt_min || step.value > options->dt_max) {
        step.value = step.value < options->dt_min ? options->dt_min : options->dt_max;
        step.slope = 0;
    }
    return step;
}

PORTABLE struct sloped fused_beta(const struct backward_call *call, int32_t token, int32_t step,
                                  int32_t head)
{
    const struct view *given = &call->inputs[OP_BETA];
    const float x =
        given->data ? view_get(given, token, step * call->shape.value_heads + head, 0) : 1;
    return call->options.beta_sigmoid
               ? sloped_times(sloped_sigmoid(x), call->options.allow_neg_eigval ? 2.0F : 1.0F)
               : sloped_input(x);
}

/* What RWKV-7 multiplies k by: 1 + (rate - 1) ka. */
PORTABLE struct quad key_gain(struct quad rate, struct quad ka)
{
    for (int i = 0; i < 4; i++)
        rate.at[i] = 1 + (rate.at[i] - 1) * ka.at[i];
    return rate;
}

#endif

// Gates and betas, with the steps that fuse into the kernels.
#pragma once

#include "kernels/cuda/forms.cuh"

namespace recurd
{

constexpr float L2NORM_EPSILON = 1e-6f;

// A gate to base 2. Already this gives zero in fp32, and a lower one would cost sums their
// precision.
constexpr float LOWEST_LOG = -150;

DEVICE float gate_log2(float g)
{
    const float log = g * float(M_LOG2E);
    return log < LOWEST_LOG ? LOWEST_LOG : log;
}

DEVICE float softplus(float x)
{
    return x > 20 ? x : log1pf(expf(x));
}

// To 2e-5 of the result, however small that is.
DEVICE float fast_softplus(float x)
{
    const float y = fast_exp2(-float(M_LOG2E) * fabsf(x));
    const float rest = y < 1.0f / 64 ? y * fmaf(y, fmaf(y, 1.0f / 3, -0.5f), 1) : __logf(1 + y);
    return (x < 0 ? 0 : x) + rest;
}

DEVICE float beta_from(float raw, const op_options &options)
{
    return options.beta_sigmoid ? __frcp_rn(1 + expf(-raw)) * (options.allow_neg_eigval + 1) : raw;
}

struct Gate {
    float g = 0; // with beta = 0, a token that changes nothing
    float beta = 0;
};

// For the gated delta rule. Fetching is apart from converting, so that loads can stay in flight.
class GateReader
{
  public:
    struct Raw {
        uint32_t g, beta;
    };

    DEVICE GateReader(const advance &call, int head) : call(call), head(head)
    {
        if (!call.options.gate_in_kernel)
            return;
        rate = -expf(load_element(call.inputs[OP_A_LOG], 0, head));
        if (call.inputs[OP_DT_BIAS].data)
            bias = load_element(call.inputs[OP_DT_BIAS], 0, head);
    }

    DEVICE Raw fetch(int token) const
    {
        const advance_tensor &g = call.inputs[OP_G], &beta = call.inputs[OP_BETA];
        return {g.data ? load_bits(g, token, head) : 0,
                beta.data ? load_bits(beta, token, head) : 0};
    }

    DEVICE Gate convert(Raw raw) const
    {
        Gate gate{0, 1};
        if (call.inputs[OP_G].data) {
            gate.g = bits_to_float(raw.g, call.inputs[OP_G].dtype);
            if (call.options.gate_in_kernel)
                gate.g = rate * softplus(gate.g + bias);
        }
        if (call.inputs[OP_BETA].data)
            gate.beta =
                beta_from(bits_to_float(raw.beta, call.inputs[OP_BETA].dtype), call.options);
        return gate;
    }

  private:
    const advance &call;
    int head;
    float rate = 0;
    float bias = 0;
};

// Of any operator. Where each channel has a gate of its own, g is 0.
template <Form FORM>
DEVICE Gate row_gate(const advance &call, int head, Row row)
{
    if constexpr (FORM == Form::DELTA_RULE) {
        const GateReader reader(call, head);
        return reader.convert(reader.fetch(row.token));
    }
    const op_options &options = call.options;
    const auto read = [&](op_input input, int token, int offset, float otherwise) {
        const advance_tensor &tensor = call.inputs[input];
        return tensor.data ? load_element(tensor, token, offset) : otherwise;
    };
    const float beta = read(OP_BETA, row.token, row.step * call.shape.value_heads + head, 1);
    if constexpr (gates_channels(FORM))
        return {0, beta_from(beta, options)};

    const float raw = read(OP_G, row.token, head, 0), bias = read(OP_DT_BIAS, 0, head, 0);
    const float rate = read(options.gate_in_kernel ? OP_A_LOG : OP_RATE, 0, head, 0);
    if (call.shape.kind == OP_MAMBA2) {
        const float step = options.dt_softplus ? softplus(raw + bias) : raw + bias;
        const float size = step < options.dt_min   ? options.dt_min
                           : step > options.dt_max ? options.dt_max
                                                   : step;
        return {size * rate, size};
    }
    const float g = options.gate_in_kernel ? -expf(rate) * softplus(raw + bias) : raw + rate;
    return {row.step == 0 ? g : 0, beta_from(beta, options)};
}

// Turns the raw input of a value head's key channels into their gates.
class ChannelGates
{
  public:
    DEVICE ChannelGates(const advance &call, int head)
        : options(call.options),
          rate(options.gate_in_kernel ? expf(load_element(call.inputs[OP_A_LOG], 0, head)) : 0)
    {
    }

    DEVICE bool transforms() const
    {
        return options.gate_in_kernel;
    }

    // `biased` includes dt_bias. Only if transforms().
    template <bool FAST>
    DEVICE float transformed(float biased) const
    {
        if (options.lower_bound != 0)
            return options.lower_bound * fast_sigmoid(rate * biased);
        return -rate * (FAST ? fast_softplus(biased) : softplus(biased));
    }

  private:
    const op_options &options;
    float rate;
};

} // namespace recurd

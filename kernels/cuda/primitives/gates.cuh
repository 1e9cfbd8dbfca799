// Gates, betas and learned parameters, with the steps that fuse into the kernels.
#pragma once

#include "kernels/cuda/primitives/launch.cuh"

namespace recurd
{

constexpr float L2NORM_EPSILON = 1e-6f;

// A gate to base 2. Already this gives zero in fp32, and a lower one would cost sums their
// precision.
constexpr float LOWEST_LOG = -150;

DEVICE float gate_log2(float g, float scale = 1)
{
    const float log = g * (float(M_LOG2E) * scale), lowest = LOWEST_LOG * scale;
    return log < lowest ? lowest : log;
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
// With RowGates in its place, the Hopper kernel spills.
class GateReader
{
  public:
    struct Raw {
        uint32_t g, beta;
    };

    DEVICE GateReader(const Call &call, int head) : call(call), head(head)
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
    const Call &call;
    int head;
    float rate = 0;
    float bias = 0;
};

// The same for any operator. Where each channel has a gate of its own, g is 0.
template <Form FORM>
class RowGates
{
  public:
    struct Raw {
        Fetched<1> g, beta;
    };

    DEVICE RowGates(const Call &call, int head) : call(call), head(head)
    {
    }

    // Once, before any convert().
    DEVICE void fetch_parameters()
    {
        bias = fetch_element(call.inputs[OP_DT_BIAS], 0, head);
        rate = call.options.gate_in_kernel ? fetch_element(call.inputs[OP_A_LOG], 0, head)
                                           : fetch_element(call.inputs[OP_RATE], 0, head);
    }

    DEVICE Raw fetch(Row row, bool present = true) const
    {
        return {fetch_element(call.inputs[OP_G], row.token, head, present),
                fetch_element(call.inputs[OP_BETA], row.token,
                              row.step * call.shape.value_heads + head, present)};
    }

    DEVICE Gate convert(const Raw &raw, Row row) const
    {
        const op_options &options = call.options;
        const float beta = FORM != Form::RANK_TWO && call.inputs[OP_BETA].data
                               ? beta_from(raw.beta[0], options)
                               : 1;
        if constexpr (gates_channels(FORM))
            return {0, beta};
        float x = raw.g[0];
        if (options.gate_in_kernel || options.dt_softplus)
            x = softplus(x + bias[0]);
        else if (call.step_gate)
            x += bias[0];
        if (call.step_gate) {
            const float size = x < options.dt_min   ? options.dt_min
                               : x > options.dt_max ? options.dt_max
                                                    : x;
            return {size * rate[0], size};
        }
        const float g = options.gate_in_kernel ? -expf(rate[0]) * x : x + rate[0];
        return {row.step == 0 ? g : 0, beta};
    }

  private:
    const Call &call;
    int head;
    Fetched<1> bias, rate;
};

// The parameter that an operator has for each key channel: dt_bias, u or ka.
struct ChannelParameter {
    const advance_tensor &tensor;
    int row;
    int offset;

    DEVICE ChannelParameter(const Launch &launch, int sequence, int head)
        : tensor(launch.call.inputs[launch.call.reads_first              ? OP_BONUS
                                    : launch.call.form == Form::RANK_TWO ? OP_KA
                                                                         : OP_DT_BIAS]),
          row(launch.call.reads_first ? sequence : 0),
          offset(launch.head_offset(launch.call.form == Form::RANK_TWO ? OP_K : OP_G, head))
    {
    }

    DEVICE float operator[](int channel) const
    {
        return fetch_element(tensor, row, offset + channel)[0];
    }
};

// Mamba2's D, for every 32nd of the `count` columns from `first` on.
template <int COUNT>
DEVICE Fetched<COUNT> fetch_skip(const Call &call, int head, int first, int count)
{
    const advance_tensor &skip = call.inputs[OP_SKIP];
    const bool wide = skip.token_stride > 0;
    return {skip, head, wide ? first : head, wide ? WARP : 0,
            [&](int i) { return i * WARP < count; }};
}

// Turns the raw input of a value head's key channels into their gates.
class ChannelGates
{
  public:
    DEVICE ChannelGates(const op_options &options, float log_rate)
        : options(options), rate(options.gate_in_kernel ? expf(log_rate) : 0)
    {
    }

    DEVICE ChannelGates(const Call &call, int head)
        : ChannelGates(call.options, fetch_element(call.inputs[OP_A_LOG], 0, head)[0])
    {
    }

    DEVICE bool transforms() const
    {
        return options.gate_in_kernel;
    }

    // To inputs that include dt_bias. Only if transforms().
    template <bool FAST, int COUNT>
    DEVICE void apply(float (&g)[COUNT]) const
    {
        if (options.lower_bound != 0)
#pragma unroll
            for (float &x : g)
                x = options.lower_bound * fast_sigmoid(rate * x);
        else
#pragma unroll
            for (float &x : g)
                x = -rate * (FAST ? fast_softplus(x) : softplus(x));
    }

  private:
    const op_options &options;
    float rate;
};

} // namespace recurd

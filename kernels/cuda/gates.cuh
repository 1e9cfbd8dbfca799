// A value head's gate and beta, with the steps that fuse into the kernels.
#pragma once

#include "kernels/cuda/elements.cuh"

namespace recurd
{

constexpr float L2NORM_EPSILON = 1e-6f;

struct Gate {
    float g = 0; // with beta = 0, a token that changes nothing
    float beta = 0;
};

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
        if (call.inputs[OP_BETA].data) {
            gate.beta = bits_to_float(raw.beta, call.inputs[OP_BETA].dtype);
            if (call.options.beta_sigmoid)
                gate.beta = __frcp_rn(1 + expf(-gate.beta)) * (call.options.allow_neg_eigval + 1);
        }
        return gate;
    }

  private:
    DEVICE static float softplus(float x)
    {
        return x > 20 ? x : log1pf(expf(x));
    }

    const advance &call;
    int head;
    float rate = 0;
    float bias = 0;
};

} // namespace recurd

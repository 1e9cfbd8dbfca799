// Every operator is a case of one recurrence. With d = e^g, a token does
//
//   PER_HEAD, PER_CHANNEL     S = d S;  S += k (beta (v - S'k))', or without a delta term k (beta
//   v)' RANK_TWO                  S = d S + b (a'S) + k v'
//
// and o = scale S'q. What reads the state so as to change it, k or a, is called the *delta key*.
// The delta product takes several such *rows* for a token, with its gate on the first and its
// output from the last. Mamba2's step size is a beta. RWKV-6 reads the state before the token
// changes it.
#pragma once

#include "kernels/cuda/primitives/elements.cuh"

namespace recurd
{

enum class Form {
    PER_HEAD,
    PER_CHANNEL,
    RANK_TWO,
};

HOST_DEVICE constexpr bool gates_channels(Form form)
{
    return form >= Form::PER_CHANNEL;
}

HOST_DEVICE Form form_of(op_kind kind)
{
    return kind == OP_RWKV7                                       ? Form::RANK_TWO
           : kind == OP_KDA || kind == OP_GLA || kind == OP_RWKV6 ? Form::PER_CHANNEL
                                                                  : Form::PER_HEAD;
}

// Some kernels are made for this alone.
HOST_DEVICE bool is_plain_delta_rule(const op_shape &shape)
{
    return shape.kind == OP_GATED_DELTA_RULE && shape.state_type == RECURD_F32;
}

HOST_DEVICE bool has_delta_key(op_kind kind)
{
    return kind == OP_GATED_DELTA_RULE || kind == OP_GATED_DELTA_PRODUCT || kind == OP_KDA ||
           kind == OP_RWKV7;
}

template <Form FORM>
DEVICE bool has_delta_key(const advance &call)
{
    return FORM == Form::RANK_TWO || has_delta_key(call.shape.kind);
}

template <Form FORM>
DEVICE bool reads_first(const advance &call)
{
    return FORM == Form::PER_CHANNEL && call.shape.kind == OP_RWKV6;
}

// With Mamba2's D or z.
DEVICE bool finishes_outputs(const advance &call)
{
    return call.inputs[OP_SKIP].data || call.inputs[OP_Z].data;
}

template <Form FORM>
DEVICE int rows_per_token(const advance &call)
{
    return FORM == Form::PER_HEAD ? call.options.householders : 1;
}

struct Row {
    int token;
    int step;
    bool is_last;

    // Row `index` of those from `first_token` on. There are 1 to 4 to a token.
    DEVICE Row(int first_token, unsigned index, int per_token)
    {
        const int passed = per_token == 3 ? index / 3 : index >> per_token / 2;
        token = first_token + passed;
        step = index - passed * per_token;
        is_last = step + 1 == per_token;
    }
};

DEVICE float updated_key(float k, float rate, float ka)
{
    return k * fmaf(rate - 1, ka, 1);
}

// RWKV-7's channel, from the form that has a unit key in b's place and the in-context rate in a's.
DEVICE void expand_rate(float &k, float &a, float &b, float ka)
{
    const float rate = a;
    k = updated_key(k, rate, ka);
    a = -b;
    b *= rate;
}

} // namespace recurd

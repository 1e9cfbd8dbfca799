// Every operator is a case of one recurrence. With d = e^g, a token does
//
//   PER_HEAD, PER_CHANNEL     S = d S;  S += k (beta (v - S'k))', or without a delta term k (beta
//   v)' RANK_TWO                  S = d S + b (a'S) + k v'
//
// and o = scale S'q. What reads the state so as to change it, k or a, is called the *eraser*. The
// delta product takes several such *rows* for a token, with its gate on the first and its output
// from the last. Mamba2's step size is a beta. RWKV-6 reads the state before the token changes it.
#pragma once

#include "kernels/cuda/elements.cuh"

namespace recurd
{

enum class Form {
    DELTA_RULE, // a PER_HEAD that is compiled for one operator, and the simplest of its layers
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

HOST_DEVICE bool has_eraser(op_kind kind)
{
    return kind == OP_GATED_DELTA_RULE || kind == OP_GATED_DELTA_PRODUCT || kind == OP_KDA ||
           kind == OP_RWKV7;
}

template <Form FORM>
DEVICE bool has_eraser(const advance &call)
{
    return FORM == Form::DELTA_RULE || FORM == Form::RANK_TWO || has_eraser(call.shape.kind);
}

template <Form FORM>
DEVICE bool reads_first(const advance &call)
{
    return FORM == Form::PER_CHANNEL && call.shape.kind == OP_RWKV6;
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

// Within a token's part of `input`, where a value head's channels begin.
DEVICE int head_offset(const op_shape &shape, op_input input, int head, int step = 0)
{
    const int key_head = head / (shape.value_heads / shape.key_heads);
    return input == OP_V || input == OP_Z ? (step * shape.value_heads + head) * shape.value_dim
           : input == OP_G                ? head * shape.key_dim
           : input == OP_K                ? (step * shape.key_heads + key_head) * shape.key_dim
                                          : key_head * shape.key_dim;
}

// The parameter that an operator has for each key channel: dt_bias, u or ka. It is 0 if absent.
struct ChannelParameter {
    const advance_tensor *tensor;
    int row;
    int offset;

    DEVICE ChannelParameter(const advance &call, int sequence, int head)
    {
        const op_kind kind = call.shape.kind;
        tensor = &call.inputs[kind == OP_RWKV6 ? OP_BONUS : kind == OP_RWKV7 ? OP_KA : OP_DT_BIAS];
        row = kind == OP_RWKV6 ? sequence : 0;
        offset = head_offset(call.shape, kind == OP_RWKV7 ? OP_K : OP_G, head);
    }

    DEVICE float operator[](int channel) const
    {
        return tensor->data ? load_element(*tensor, row, offset + channel) : 0;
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

// Mamba2's D.
DEVICE float skip_weight(const advance &call, int head, int column)
{
    const advance_tensor &skip = call.inputs[OP_SKIP];
    return !skip.data          ? 0
           : skip.token_stride ? load_element(skip, head, column)
                               : load_element(skip, 0, head);
}

} // namespace recurd

// Every operator is a case of one recurrence, in one of three forms. With d = e^g, a token does
//
//   form           update                                   g
//   PER_HEAD       S = d S;  S += beta k (v - S'k)'         one number for each head
//   PER_CHANNEL    the same                                 one for each key channel
//   RANK_TWO       S = d S + b (a'S) + k v'                 one for each key channel
//
// and its output is o = scale S'q. An operator without a delta term leaves out S'k. The vector that
// reads the state for the update, k or a, is the *delta key*.
//
// Kernels work on *rows*. A token is one row, except that the delta product takes several, with the
// gate on the first and the output from the last. Mamba2's step size acts as beta. RWKV-6 reads its
// output before the update.
#pragma once

#include "kernels/cuda/primitives/elements.cuh"

#include <algorithm>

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

// From an operator's descriptor, which device code cannot reach.
struct Traits {
    Form form;
    bool delta;
    bool reads_first;
    bool step_gate;
};

// The traits come first, to share a line of the constant cache with the shape.
struct Call : Traits, advance {
    Call() = default;

    Call(const advance &call) : advance(call)
    {
        const op_descriptor &op = *op_describe(shape.kind);
        form = op.rank_two ? Form::RANK_TWO : op.channel_gates ? Form::PER_CHANNEL : Form::PER_HEAD;
        delta = op.delta;
        reads_first = op.reads_first;
        step_gate = op.step_gate;
        states.null_slot = states.has_null_slot ? states.null_slot : -1;
        states.slots_stride = std::max(states.slots_stride, 1);
    }
};

// These let a kernel for one form drop the branches that only other forms take.

template <Form FORM>
DEVICE bool uses_delta(const Call &call)
{
    return FORM == Form::RANK_TWO || call.delta;
}

template <Form FORM>
DEVICE bool reads_first(const Call &call)
{
    return FORM == Form::PER_CHANNEL && call.reads_first;
}

// With Mamba2's D or z.
HOST_DEVICE bool finishes_outputs(const Call &call)
{
    return call.inputs[OP_SKIP].data || call.inputs[OP_Z].data;
}

template <Form FORM>
DEVICE int rows_per_token(const Call &call)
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

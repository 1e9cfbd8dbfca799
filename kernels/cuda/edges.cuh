// What crosses the edges of an advance beside the state: the convolution's window of earlier
// inputs, and the spare bytes.
//
//   y_t = silu(bias + sum over j of weight_j x_(t - W + 1 + j)), rounded to the type of x
#pragma once

#include "kernels/cuda/jobs.cuh"

namespace recurd
{

static_assert(OP_Q == 0 && OP_K == 1 && OP_V == 2, "they index Launch::first_channels");

constexpr int MAX_TAPS = OP_MAX_CONV_WIDTH;

// One channel's weights, which end with the present token's. Every kernel gets the same bits.
class Filter
{
  public:
    Filter() = default;

    DEVICE Filter(const advance &call, int channel)
    {
        const int width = call.shape.conv_width;
        const advance_tensor &biases = call.inputs[OP_CONV_BIAS];
        bias = biases.data ? load_element(biases, 0, channel) : 0;
#pragma unroll
        for (int back = 0; back < MAX_TAPS; back++)
            weights[back] = back < width ? load_element(call.inputs[OP_CONV_WEIGHT], 0,
                                                        (channel + 1) * width - 1 - back)
                                         : 0;
    }

    // input(back) is that of `back` tokens ago. It must be finite even beyond the width.
    template <class Input>
    DEVICE float operator()(Input input) const
    {
        float sum = bias;
#pragma unroll
        for (int back = MAX_TAPS - 1; back >= 0; back--)
            sum = fmaf(weights[back], input(back), sum);
        return silu(sum);
    }

  private:
    float weights[MAX_TAPS];
    float bias;
};

// Of one sequence that is not padding. A channel is an offset in a token's q, k or v.
class Edges
{
  public:
    DEVICE Edges(const Launch &launch, int sequence)
        : launch(launch), call(launch.call), slot(slot_offset(launch, sequence)),
          first_token(launch.first_token(sequence)), tokens(launch.taken(sequence))
    {
    }

    // `token` counts from the sequence's first in this advance.
    DEVICE float convolved(op_input input, int offset, int token) const
    {
        const Filter filter(call, launch.first_channels[input] + offset);
        return rounded(call.inputs[OP_Q].dtype, filter([&](int back) {
                           return back < call.shape.conv_width ? raw(input, offset, token - back)
                                                               : 0;
                       }));
    }

    // Once nothing reads this channel of the old window any more.
    DEVICE void move_window(op_input input, int offset) const
    {
        if (!call.states.final_window)
            return;
        const int rows = call.shape.conv_width - 1;
        float kept[MAX_TAPS - 1];
#pragma unroll
        for (int row = 0; row < MAX_TAPS - 1; row++)
            kept[row] = row < rows ? raw(input, offset, tokens - rows + row) : 0;
#pragma unroll
        for (int row = 0; row < MAX_TAPS - 1; row++)
            if (row < rows)
                in_slot(call.states.final_window, slot)[window_index(input, offset, row)] =
                    kept[row];
    }

    // By `threads` threads, of which this is number `thread`.
    DEVICE void keep_spare(int thread, int threads) const
    {
        const advance_tensor &spare = call.inputs[OP_SPARE];
        if (!spare.data || !call.states.spare || tokens == 0)
            return;
        const int64_t row = int64_t(first_token + tokens - 1) * spare.token_stride;
        const uint16_t *from =
            static_cast<const uint16_t *>(spare.data) + row * (element_bytes(spare.dtype) / 2);
        uint16_t *to = static_cast<uint16_t *>(in_slot(call.states.spare, slot));
#pragma unroll 4
        for (int i = thread; i < call.shape.spare_bytes / 2; i += threads)
            to[i] = from[i];
    }

    // Every one of the `blocks` that read a key head's part of the window calls this when it is
    // done with it, and the last is told so. That leaves the counter at zero again.
    DEVICE bool leaves_last(int key_head, unsigned blocks) const
    {
        unsigned *counter = reinterpret_cast<unsigned *>(in_slot(call.states.arrivals, slot));
        __syncthreads();
        bool last = false;
        if (threadIdx.x == 0) {
            __threadfence();
            last = atomicInc(counter + key_head, blocks - 1) == blocks - 1;
        }
        return __syncthreads_or(last);
    }

  private:
    DEVICE int window_index(op_input input, int offset, int row) const
    {
        return row * call.shape.conv_channels + launch.first_channels[input] + offset;
    }

    DEVICE float raw(op_input input, int offset, int token) const
    {
        if (token >= 0)
            return load_element(call.inputs[input], first_token + token, offset);
        const int row = call.shape.conv_width - 1 + token;
        const float *window = call.states.initial_window;
        return window ? in_slot(window, slot)[window_index(input, offset, row)] : 0;
    }

    const Launch &launch;
    const advance &call;
    int64_t slot;
    int first_token;
    int tokens;
};

} // namespace recurd

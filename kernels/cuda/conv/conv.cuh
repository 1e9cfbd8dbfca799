// The causal convolution over q, k and v, whose window of earlier inputs a slot keeps beside the
// state; and the spare bytes, which it keeps likewise.
//
//   y_t = silu(bias + sum over j of weight_j x_(t - W + 1 + j)), rounded to the type of x
#pragma once

#include "kernels/cuda/primitives/slots.cuh"

namespace recurd
{

static_assert(OP_Q == 0 && OP_K == 1 && OP_V == 2, "they index Launch::first_channels");

constexpr int MAX_TAPS = OP_MAX_CONV_WIDTH;

// One channel's last inputs: [0] is the one before the present token. Beyond the width they are
// of no account.
struct Window {
    float inputs[MAX_TAPS - 1];

    DEVICE static Window of(const Fetched<MAX_TAPS - 1> &raw)
    {
        return {raw[0], raw[1], raw[2]};
    }

    DEVICE void slide(float x)
    {
#pragma unroll
        for (int back = MAX_TAPS - 2; back > 0; back--)
            inputs[back] = inputs[back - 1];
        inputs[0] = x;
    }
};

// One channel's weights. Every kernel gets the same bits.
class Filter
{
  public:
    struct Raw {
        Fetched<MAX_TAPS> weights;
        Fetched<1> bias;
    };

    DEVICE static Raw fetch(const Call &call, int channel, bool present = true)
    {
        const int width = call.shape.conv_width;
        return {{call.inputs[OP_CONV_WEIGHT], 0, (channel + 1) * width - 1, -1,
                 [&](int back) { return present && back < width; }},
                fetch_element(call.inputs[OP_CONV_BIAS], 0, channel, present)};
    }

    Filter() = default;

    DEVICE Filter(const Call &call, const Raw &raw)
        : width(call.shape.conv_width), bias(raw.bias[0])
    {
#pragma unroll
        for (int back = 0; back < MAX_TAPS; back++)
            weights[back] = raw.weights[back];
    }

    // From the weights of the oldest input to that of the present one.
    DEVICE Filter(const float4 &taps, float bias)
        : width(MAX_TAPS), weights{taps.w, taps.z, taps.y, taps.x}, bias(bias)
    {
    }

    // Convolves the present token's input, and slides the window over it.
    DEVICE float take(Window &window, float x) const
    {
        float sum = bias;
#pragma unroll
        for (int back = MAX_TAPS - 1; back > 0; back--)
            if (back < width)
                sum = fmaf(weights[back], window.inputs[back - 1], sum);
        window.slide(x);
        return silu(fmaf(weights[0], x, sum));
    }

  private:
    int width;
    float weights[MAX_TAPS];
    float bias;
};

// The window and the spare bytes of one sequence that is not padding.
class Conv
{
  public:
    // `slot` is the offset of its state, and `window_slot` that of its window.
    DEVICE Conv(const Launch &launch, int sequence, int64_t slot, int64_t window_slot)
        : launch(launch), call(launch.call), windows(call.states.windows), sequence(sequence),
          slot(slot), window_slot(window_slot)
    {
    }

    DEVICE Conv(const Launch &launch, int sequence, int64_t slot)
        : Conv(launch, sequence, slot,
               launch.call.states.windows.slot_bytes
                   ? launch.slot(sequence) * launch.call.states.windows.slot_bytes
                   : slot)
    {
    }

    // For Window::of().
    DEVICE Fetched<MAX_TAPS - 1> fetch_window(int channel) const
    {
        if (!windows.initial || !launch.has_initial(sequence))
            return {};
        const int newest = call.shape.conv_width - 2 + launch.accepted(sequence) - 1;
        return {{in_slot(windows.initial, window_slot), windows.dtype, windows.row_stride},
                newest,
                channel * windows.channel_stride,
                -windows.row_stride,
                [&](int back) { return back < call.shape.conv_width - 1; }};
    }

    // Null if the window is not kept.
    DEVICE void *final_window() const
    {
        return windows.final ? in_global(in_slot(windows.final, window_slot)) : nullptr;
    }

    DEVICE int64_t place(int row, int channel) const
    {
        return int64_t(row) * windows.row_stride + channel * windows.channel_stride;
    }

    // Once nothing reads this channel of the old window any more.
    DEVICE void keep(int channel, const Window &window) const
    {
        const int rows = call.shape.conv_width - 1;
        if (void *stored = final_window())
#pragma unroll
            for (int back = 0; back < MAX_TAPS - 1; back++)
                if (back < rows)
                    store_element(stored, windows.dtype, place(rows - 1 - back, channel),
                                  window.inputs[back]);
    }

    // By `threads` threads, of which this is number `thread`.
    DEVICE void keep_spare(int thread, int threads) const
    {
        const advance_tensor &spare = call.inputs[OP_SPARE];
        if (!spare.data || !call.states.spare || launch.taken(sequence) == 0)
            return;
        const int64_t last = launch.first_token(sequence) + launch.taken(sequence) - 1;
        const uint16_t *__restrict__ from =
            static_cast<const uint16_t *>(spare.data) +
            last * spare.token_stride * (element_bytes(spare.dtype) / 2);
        uint16_t *__restrict__ to = static_cast<uint16_t *>(in_slot(call.states.spare, slot));
#pragma unroll 4
        for (int i = thread; i < call.shape.spare_bytes / 2; i += threads)
            to[i] = from[i];
    }

    DEVICE unsigned *arrivals(int key_head) const
    {
        return reinterpret_cast<unsigned *>(in_slot(call.states.arrivals, slot)) + key_head;
    }

  private:
    const Launch &launch;
    const Call &call;
    const advance_windows &windows;
    int sequence;
    int64_t slot;
    int64_t window_slot;
};

// Several blocks may read a key head's part of a window, and the last of them moves it on. One
// thread of each calls this once its block has what it read. The last leaves the counter at zero
// again.
DEVICE bool arrives_last(unsigned *counter, unsigned blocks)
{
    return atomicInc(counter, blocks - 1) == blocks - 1;
}

} // namespace recurd

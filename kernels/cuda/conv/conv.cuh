// What crosses the edges of an advance beside the state: the convolution's window of earlier
// inputs, and the spare bytes.
//
//   y_t = silu(bias + sum over j of weight_j x_(t - W + 1 + j)), rounded to the type of x
#pragma once

#include "kernels/cuda/context_parallel/jobs.cuh"

namespace recurd
{

static_assert(OP_Q == 0 && OP_K == 1 && OP_V == 2, "they index Launch::first_channels");

constexpr int MAX_TAPS = OP_MAX_CONV_WIDTH;

// One channel's last inputs: [0] is the one before the present token. Beyond the width they are
// of no account.
struct Window {
    float inputs[MAX_TAPS - 1];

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

    DEVICE static Raw fetch(const advance &call, int channel, bool present = true)
    {
        const int width = call.shape.conv_width;
        return {{call.inputs[OP_CONV_WEIGHT], 0, (channel + 1) * width - 1, -1,
                 [&](int back) { return present && back < width; }},
                fetch_element(call.inputs[OP_CONV_BIAS], 0, channel, present)};
    }

    Filter() = default;

    DEVICE Filter(const advance &call, const Raw &raw)
        : width(call.shape.conv_width), bias(raw.bias[0])
    {
#pragma unroll
        for (int back = 0; back < MAX_TAPS; back++)
            weights[back] = raw.weights[back];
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

// Of one sequence that is not padding.
class Conv
{
  public:
    // `slot` is its offset.
    DEVICE Conv(const Launch &launch, int sequence, int64_t slot)
        : launch(launch), call(launch.call), sequence(sequence), slot(slot)
    {
    }

    DEVICE Window window(int channel, bool present = true) const
    {
        auto *stored = static_cast<const float *>(call.states.windows.initial);
        Window window{};
        if (stored && present)
            for_each_input(in_global(in_slot(stored, slot)), channel,
                           [&](int back, const float &x) { window.inputs[back] = x; });
        return window;
    }

    // Once nothing reads this channel of the old window any more.
    DEVICE void keep(int channel, const Window &window) const
    {
        if (auto *stored = static_cast<float *>(call.states.windows.final))
            for_each_input(in_global(in_slot(stored, slot)), channel,
                           [&](int back, float &x) { x = window.inputs[back]; });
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

    // One thread of each of the `blocks` that read a key head's part of the window calls this, once
    // its block has what it read. The last leaves the counter at zero again.
    DEVICE bool arrives_last(int key_head, unsigned blocks) const
    {
        unsigned *counters = reinterpret_cast<unsigned *>(in_slot(call.states.arrivals, slot));
        return atomicInc(counters + key_head, blocks - 1) == blocks - 1;
    }

  private:
    template <class Float, class Visit>
    DEVICE void for_each_input(Float *stored, int channel, Visit visit) const
    {
        const int rows = call.shape.conv_width - 1;
#pragma unroll
        for (int back = 0; back < MAX_TAPS - 1; back++)
            if (back < rows)
                visit(back, stored[(rows - 1 - back) * call.shape.conv_channels + channel]);
    }

    const Launch &launch;
    const advance &call;
    int sequence;
    int64_t slot;
};

} // namespace recurd

// Staging q, k and v for the decode kernel, with the convolution and the L2 norm.
//
// A warp takes one of them through all the rows, four channels to a lane. So a norm needs no
// barrier after the convolution, and a warp waits for memory once. The window and the weights have
// the type of the inputs, and decode.cu checks that all of their quads are aligned.
#pragma once

#include "kernels/cuda/decode/params.cuh"

namespace recurd::decode
{

// A lane's four channels of q, k or the block's part of v. Without CONVOLVES it ignores windows.
template <class T, bool CONVOLVES>
class Vector
{
  public:
    DEVICE Vector(const Params &params, const Part &part, int input)
        : params(params), source(params.vectors[input]), input(input),
          offset((input == OP_V ? part.first_value : part.key_head * params.shape.key_dim) +
                 4 * lane_index()),
          present(4 * lane_index() < (input == OP_V ? part.columns : params.shape.key_dim))
    {
    }

    DEVICE bool convolves() const
    {
        return CONVOLVES && params.windows;
    }

    DEVICE void locate(const Sequence &sequence, Slot slot)
    {
        first = opaque(element(sequence, 0));
        if (!CONVOLVES)
            return;
        const int channel = params.first_channels[input] + offset;
        weights = opaque(static_cast<const T *>(params.weights) + channel * MAX_TAPS);
        window =
            opaque(slot.in(static_cast<T *>(params.windows), params.window_slot_bytes) + channel);
    }

    DEVICE void prefetch_window() const
    {
        if (convolves() && present) {
#pragma unroll
            for (int row = 0; row < PAST; row++)
                prefetch(row_of_window(row));
            prefetch(weights);
        }
    }

    // Starts the loads. Without `has_window`, that is zero.
    DEVICE void order(const Sequence &sequence, bool has_window)
    {
        x = fetch(first, present && sequence.tokens > 0);
        if (!convolves())
            return;
#pragma unroll
        for (int row = 0; row < PAST; row++)
            past[row] = fetch(old_row(sequence, row), present && has_window);
#pragma unroll
        for (int c = 0; c < 4; c++)
            taps[c] = fetch(weights + c * MAX_TAPS, present);
        biases =
            fetch(static_cast<const T *>(params.biases) + (params.first_channels[input] + offset),
                  present && params.biases);
    }

    DEVICE void stage(const Sequence &sequence)
    {
#pragma unroll 1
        for (int index = 0; index < sequence.rows;) {
            float4 y = convolves() ? convolve(x) : load_quad(x.of);
            const float squares = lane_sum(sum_of({y.x * y.x, y.y * y.y, y.z * y.z, y.w * y.w}));
            y = scaled(y,
                       input != OP_V && params.normalises ? rsqrtf(squares + L2NORM_EPSILON) : 1);
            store_quad(staged_row(index).vectors[input] + 4 * lane_index(), y);
            if (++index < sequence.rows)
                x = fetch(element(sequence, index), present);
        }
    }

    // After stage(), and once no block has yet to read the old window.
    DEVICE void keep_window(const Sequence &sequence) const
    {
        if (!present)
            return;
        if (sequence.is_draft)
            return keep_draft(sequence);
#pragma unroll
        for (int row = 0; row < PAST; row++)
            put(row_of_window(row), past[row]);
    }

  private:
    static constexpr int PAST = MAX_TAPS - 1;
    using Quad = Neighbours<T, 4>;
    using Bits = std::conditional_t<sizeof(T) == 2, uint2, uint4>;

    DEVICE static Quad fetch(const T *at, bool present)
    {
        const Bits bits = present ? *reinterpret_cast<const Bits *>(in_global(at)) : Bits{};
        return reinterpret_cast<const Quad &>(bits);
    }

    DEVICE static void put(T *at, const Quad &quad)
    {
        *reinterpret_cast<Bits *>(in_global(opaque(at))) = reinterpret_cast<const Bits &>(quad);
    }

    DEVICE const T *element(const Sequence &sequence, int index) const
    {
        return static_cast<const T *>(source.data) + (source.offset(sequence.row(index)) + offset);
    }

    DEVICE T *row_of_window(int row) const
    {
        return window + row * params.window_row_stride;
    }

    DEVICE const T *old_row(const Sequence &sequence, int row) const
    {
        return row_of_window(max(sequence.accepted - 1, 0) + row);
    }

    // A draft leaves the old window without its oldest row, and then all of its tokens.
    DEVICE void keep_draft(const Sequence &sequence) const
    {
        const Quad older = fetch(old_row(sequence, 1), !sequence.is_fresh);
        const Quad newer = fetch(old_row(sequence, 2), !sequence.is_fresh);
        put(row_of_window(0), older);
        put(row_of_window(1), newer);
#pragma unroll 1
        for (int token = 0; token < sequence.tokens; token++)
            put(row_of_window(2 + token), fetch(element(sequence, token), true));
    }

    // Slides the window over `raw`.
    DEVICE float4 convolve(const Quad &raw)
    {
        const float4 inputs[] = {load_quad(raw.of), load_quad(past[2].of), load_quad(past[1].of),
                                 load_quad(past[0].of)};
        const float4 bias = load_quad(biases.of);
        float4 y;
#pragma unroll
        for (int c = 0; c < 4; c++) {
            Window earlier{(&inputs[1].x)[c], (&inputs[2].x)[c], (&inputs[3].x)[c]};
            (&y.x)[c] =
                Filter(load_quad(taps[c].of), (&bias.x)[c]).take(earlier, (&inputs[0].x)[c]);
        }
        past[0] = past[1];
        past[1] = past[2];
        past[2] = raw;
        Quad rounded;
        store_quad(rounded.of, y);
        return load_quad(rounded.of);
    }

    const Params &params;
    const Source &source;
    const int input;
    const int offset;
    const bool present;
    const T *first, *weights;
    T *window; // in the slot
    Quad x, past[PAST] /* oldest first */, taps[4], biases;
};

} // namespace recurd::decode

// Staging q, k and v for the decode kernel, with the convolution and the L2 norm.
//
// A warp takes a vector through all the tokens, four channels to a lane. So a norm needs no barrier
// after the convolution, and a warp waits for memory once. The window and the weights have the type
// of the inputs, and decode.cu checks that all of their quads are aligned.
#pragma once

#include "kernels/cuda/decode/params.cuh"

namespace recurd::decode
{

// A lane's four channels of one vector. Constructing it starts the loads.
template <class T>
class Vector
{
  public:
    DEVICE Vector(const Params &params, const op_shape &shape, const Part &part,
                  const Sequence &sequence, int number)
        : params(params), source(params.sources[number])
    {
        const bool is_value = source.input == OP_V;
        const int offset =
            (is_value ? part.first_value : part.key_head * shape.key_dim) + 4 * lane_index();
        present = source.first + 4 * lane_index() < (is_value ? part.columns : shape.key_dim);
        next = static_cast<const T *>(source.data) +
               (sequence.first_token * source.token_stride + offset);
        x = fetch(next, present && sequence.tokens > 0);
        if (!params.windows)
            return;

        const int channel = source.channel + offset;
#pragma unroll
        for (int c = 0; c < 4; c++)
            taps[c] =
                fetch(static_cast<const T *>(params.weights) + channel * MAX_TAPS + c * MAX_TAPS,
                      present);
        biases = fetch(static_cast<const T *>(params.biases) + channel, present && params.biases);
        window = sequence.in(static_cast<T *>(params.windows), params.window_slot_bytes) + channel;
        const int first_row = max(sequence.accepted - 1, 0);
#pragma unroll
        for (int row = 0; row < PAST; row++)
            past[row] = fetch(window + (first_row + row) * params.window_row_stride,
                              present && !sequence.is_fresh);
    }

    DEVICE int input() const
    {
        return source.input;
    }

    // Stages the tokens. A draft, whose window no other block reads, keeps that as it is after each
    // token, each time one row further on.
    DEVICE void stage(int tokens)
    {
        unsigned char *place = shared_memory() + source.place;
#pragma unroll 1
        for (int token = 0; token < tokens;
             token++, place += params.per_token * sizeof(StagedRow)) {
            const Quad raw = x;
            next += source.token_stride;
            x = fetch(next, present && token + 1 < tokens);
            float4 y = params.windows ? convolve(raw) : load_quad(raw.of);
            if (params.speculates)
                keep_window(token);
            if (source.input != OP_V) {
                const float squares =
                    lane_sum(sum_of({y.x * y.x, y.y * y.y, y.z * y.z, y.w * y.w}));
                const float inverse = rsqrtf(squares + L2NORM_EPSILON);
                y = scaled(y, params.normalises ? inverse : 1);
                if (source.input == OP_K && lane_index() == 0) // k is the first member
                    reinterpret_cast<StagedRow *>(place)->key_norm =
                        params.normalises ? 1 : squares * inverse;
            }
            store_quad(reinterpret_cast<float *>(place) + 4 * lane_index(), y);
        }
    }

    DEVICE void keep_window(int first_row = 0) const
    {
        if (params.windows && present)
#pragma unroll
            for (int row = 0; row < PAST; row++)
                *reinterpret_cast<Bits *>(
                    in_global(opaque(window + (first_row + row) * params.window_row_stride))) =
                    reinterpret_cast<const Bits &>(past[row]);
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
    const VectorSource &source;
    bool present;
    const T *next; // the token in x
    T *window;
    Quad x, past[PAST] /* oldest first */, taps[4], biases;
};

} // namespace recurd::decode

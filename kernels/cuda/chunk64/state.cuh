// What the Hopper and the portable kernel do with their state.
#pragma once

#include "kernels/cuda/chunk64/chunk.cuh"
#include "kernels/cuda/context_parallel/jobs.cuh"
#include "kernels/cuda/primitives/fragment_state.cuh"

namespace recurd
{

// Leaves an output as it is.
struct Unfinished {
    DEVICE float operator()(float o, int, int) const
    {
        return o;
    }
};

template <class T, int K>
struct ChunkState : FragmentState<T, K> {
    using Base = FragmentState<T, K>;
    using Base::BLOCKS;
    using Base::s;
    static constexpr int PANELS = K / Panel::SIDE;

    // These kernels are never given a bf16 state.
    DEVICE void load(const Job &job, Extent extent, int first_column)
    {
        Base::reset(job, first_column);
        if (const float *from = static_cast<const float *>(job.from))
            Base::load(from, extent, first_column);
    }

    DEVICE void store(void *to, Extent extent, int first_column) const
    {
        Base::store(static_cast<float *>(to), extent, first_column);
    }

    // Does what a job asks for before its chunk number `chunk`, if anything.
    DEVICE void show(const Launch &launch, const Job &job, int chunk, Extent extent,
                     int first_column) const
    {
        if (job.warmup && chunk == job.warmup_chunk)
            record_size(&job.warmup->size_before, Base::size());
        if (job.chunk_states)
            store(job.chunk_states + chunk * launch.chunk_stride(), extent, first_column);
    }

    // The plain recurrence in fp32, for a careful chunk. `warp` picks the columns of `v` and `o`,
    // which may be the same panel. An output is stored as finish(it, its token, its column).
    template <bool HAS_DELTA, class Finish = Unfinished>
    DEVICE void step_through(KeyPanels (&keys)[PANELS], Panel &v, ChunkFactors &factors, int rows,
                             int warp, bool outputs, float output_scale, Panel &o,
                             Finish finish = {})
    {
        const int column = opaque(warp * BLOCK + fragment_row(0));
#pragma unroll 1
        for (int token = 0; token < rows; token++) {
            const float decay = exp2f(factors.gate[token]), key_scale = factors.key_scale[token];
            float u[2] = {};
            if constexpr (HAS_DELTA)
                project(keys, &KeyPanels::k, token, u);
#pragma unroll
            for (int side = 0; side < 2; side++) {
                const float value = unpack<T>(v.element(token, column + 8 * side)).x;
                u[side] = factors.beta[token] * key_scale * (value - decay * key_scale * u[side]);
            }
#pragma unroll
            for (int i = 0; i < 8 * BLOCKS; i += 2) {
                const float2 k = channels(keys, &KeyPanels::k, token, i);
                s[i] = decay * s[i] + k.x * u[i / 2 % 2];
                s[i + 1] = decay * s[i + 1] + k.y * u[i / 2 % 2];
            }
            if (!outputs)
                continue;
            project(keys, &KeyPanels::q, token, u);
            const float scale = output_scale * factors.query_scale[token];
            const int side = lane_index() % 4;
            __syncwarp();
            if (const int own = column + 8 * side; side < 2)
                o.element(token, own) =
                    pack<T>(finish(scale * (side ? u[1] : u[0]), token, own), 0);
        }
    }

  private:
    // A token's two channels of k or q that go with elements i and i + 1.
    DEVICE static float2 channels(KeyPanels (&keys)[PANELS], Panel KeyPanels::*which, int token,
                                  int i)
    {
        Panel &panel = keys[i / 8 / Panel::BLOCKS].*which;
        return unpack<T>(panel.own_pair(token, Base::row_step(i) % Panel::SIDE / 8));
    }

    // S'k or S'q, for this lane's two value columns.
    DEVICE void project(KeyPanels (&keys)[PANELS], Panel KeyPanels::*which, int token,
                        float (&result)[2]) const
    {
        float sums[4] = {};
#pragma unroll
        for (int i = 0; i < 8 * BLOCKS; i += 2) {
            const float2 x = channels(keys, which, token, i);
            sums[i % 4] += s[i] * x.x;
            sums[i % 4 + 1] += s[i + 1] * x.y;
        }
        result[0] = lane_sum<1, 4>(sums[0] + sums[1]);
        result[1] = lane_sum<1, 4>(sums[2] + sums[3]);
    }
};

// A block of (V - diag(e^G) K S)', from V' and `ks` = (K S)'.
template <class T>
DEVICE Fragment residual(const Fragment &values, const PerToken::Columns &read, const float *ks)
{
    return pack_block<T>([&](int i) { return element_of<T>(values, i) - read[i] * ks[i]; });
}

// A block of x, each token's column times its factor.
template <class T>
DEVICE Fragment pack_scaled(const float *x, const PerToken::Columns &factors)
{
    return pack_block<T>([&](int i) { return factors[i] * x[i]; });
}

DEVICE void scale_columns(float *x, const PerToken::Row &factors)
{
#pragma unroll
    for (int i = 0; i < 8 * CHUNK_BLOCKS; i++)
        x[i] *= factors.blocks[i / 8][i % 8];
}

// Stores this warp's columns of O, from O'.
template <class T>
DEVICE void store_outputs(Panel &to, int warp, const float *o, float scale)
{
#pragma unroll
    for (int j = 0; j < CHUNK_BLOCKS; j++)
        to.block(j, warp).store_transposed(pack_block<T>(
            [&](int i) { return SCALES_LAST<T> ? scale * o[8 * j + i] : o[8 * j + i]; }));
}

} // namespace recurd

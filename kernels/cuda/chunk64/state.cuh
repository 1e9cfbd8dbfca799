// The steps of chunk.cuh that a warp takes on its 16 columns of the state, between the products.
#pragma once

#include "kernels/cuda/chunk64/chunk.cuh"
#include "kernels/cuda/primitives/careful.cuh"

namespace recurd
{

// 16 of a chunk's tokens, as a CarefulBlock sees them.
struct ChunkRows {
    const KeyPanels *panels;
    const ChunkFactors &chunk;
    int block;

    DEVICE BlockAddress keys(int c) const
    {
        return panels[c / Panel::BLOCKS].k.block(block, c % Panel::BLOCKS);
    }

    DEVICE BlockAddress queries(int c) const
    {
        return panels[c / Panel::BLOCKS].q.block(block, c % Panel::BLOCKS);
    }

    DEVICE RowFactors factors(int row) const
    {
        const int first = block * BLOCK, token = first + row;
        return {chunk.gate_sum[token] - (block > 0 ? chunk.gate_sum[first - 1] : 0),
                chunk.key_scale[token], chunk.query_scale[token],
                chunk.beta[token] * chunk.key_scale[token]};
    }
};

// A careful block's coefficients lie in the quarter of a panel where its outputs will go.
struct Coefficients {
    alignas(sizeof(OutputCoefficients)) StateCoefficients in_u;
    OutputCoefficients in_o;

    DEVICE static Coefficients &in(Panel &outputs, int block)
    {
        static_assert(sizeof(Coefficients) == sizeof(Panel) / CHUNK_BLOCKS);
        return reinterpret_cast<Coefficients *>(&outputs)[block];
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

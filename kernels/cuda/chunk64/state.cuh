// The steps of chunk.cuh that a warp takes on its 16 columns of the state, between the products.
#pragma once

#include "kernels/cuda/chunk64/chunk.cuh"

namespace recurd
{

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

// Stores a block of O, from O'.
template <class T>
DEVICE void store_outputs(BlockAddress to, const float *o, float scale)
{
    to.store_transposed(pack_block<T>([&](int i) { return SCALES_LAST<T> ? scale * o[i] : o[i]; }));
}

// The same for all of this warp's columns.
template <class T>
DEVICE void store_outputs(Panel &to, int warp, const float *o, float scale)
{
#pragma unroll
    for (int j = 0; j < CHUNK_BLOCKS; j++)
        store_outputs<T>(to.block(j, warp), o + 8 * j, scale);
}

} // namespace recurd

// The triangular inverse of a block of 16 rows, by one warp.
#pragma once

#include "kernels/cuda/block16/stage.cuh"

namespace recurd::blockwise
{

// Stores (I - N)^-1 - I for a triangle N that is zero on and above its diagonal. Lanes l and l + 16
// find row l, by substitution in fp32, and return its sum of squares.
template <class T>
DEVICE float invert(const Triangle &triangle, Tile<BLOCK> &inverse, RangeWatch<T> &range)
{
    const int row = lane_index() % BLOCK;
    alignas(16) float x[BLOCK];
    float squares = 0;
#pragma unroll
    for (int first = 0; first < BLOCK; first += 4)
        store_quad(x + first, load_quad(&triangle[row][first]));
#pragma unroll
    for (int m = BLOCK - 2; m > 0; m--)
#pragma unroll
        for (int first = 0; first < m; first += 4) {
            const float4 entries = load_quad(&triangle[m][first]);
#pragma unroll
            for (int j = first; j < first + 4 && j < m; j++)
                x[j] += x[m] * (&entries.x)[j - first];
        }
#pragma unroll
    for (int j = 0; j < BLOCK - 1; j++)
        squares += x[j] * x[j];
    const int side = lane_index() / BLOCK;
    const Fragment packed = pack_block<T>([&](int i) { return side ? x[8 + i] : x[i]; });
    range.see(packed);
    inverse.row<uint4>(row)[side] = {packed.pairs[0], packed.pairs[1], packed.pairs[2],
                                     packed.pairs[3]};
    return squares;
}

} // namespace recurd::blockwise

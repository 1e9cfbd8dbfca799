// Solving with the triangle of a block of 16 rows, by one warp.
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

// Turns a block of R' into U', where U = (I - N)^-1 R, in fp32. Row j's u is final once all earlier
// rows have been added to it.
DEVICE void substitute(const Triangle &triangle, Floats &u)
{
#pragma unroll
    for (int j = 0; j + 1 < BLOCK; j++) {
        const int holder = lane_index() / 4 * 4 + j % 8 / 2, first = j % 2 + j / 8 * 4;
        const float final_u[] = {__shfl_sync(ALL_LANES, u[first], holder),
                                 __shfl_sync(ALL_LANES, u[first + 2], holder)};
#pragma unroll
        for (int i = j / 8 * 4; i < 8; i++) {
            const float4 entries = load_quad(&triangle[fragment_column(i)][j / 4 * 4]);
            u[i] = fmaf((&entries.x)[j % 4], final_u[i / 2 % 2], u[i]);
        }
    }
}

} // namespace recurd::blockwise

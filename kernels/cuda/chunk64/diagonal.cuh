// The 16 x 16 blocks on the diagonal of T = (I - N)^-1, in fp16 and in place of N's.
//
// Their 8 x 8 blocks come from substitution in fp32. With two of them, D_1 and D_2, a 16 x 16 block
// has D_2 N_21 D_1 in its corner.
#pragma once

#include "kernels/cuda/chunk64/chunk.cuh"

namespace recurd
{

// One thread solves for row `row` of T within its 8 x 8 block.
DEVICE void substitute(float (&x)[8], Panel &n, unsigned row)
{
    const unsigned block = row / 8;
#pragma unroll
    for (int j = 0; j < 8; j++)
        x[j] = row % 8 == j;
#pragma unroll
    for (int k = 7; k > 0; k--) {
        const uint4 unit = n.unit(block * 8 + k, block);
        const Fragment entries{unit.x, unit.y, unit.z, unit.w};
#pragma unroll
        for (int j = 0; j < k; j++)
            x[j] += x[k] * element_of<half>(entries, j);
    }
}

// Eight neighbours in a row of a panel.
DEVICE uint4 as_unit(const Fragment &packed)
{
    return {packed.pairs[0], packed.pairs[1], packed.pairs[2], packed.pairs[3]};
}

// One warp inverts two blocks, a row to a lane, and returns that row's strength. Beside wgmma every
// mma.sync waits its turn, so both corners go through the same two, as the halves of block-diagonal
// operands.
DEVICE float invert_diagonal(Panel &n, unsigned first_row)
{
    const unsigned row = opaque(first_row + lane_index()), unit = row / 8, side = unit % 2;
    const auto quarters_at = [](uint4 &own) { return BlockAddress{shared_address(&own)}; };
    const float strength = -unpack<half>(n.element(row, row)).x;
    const Fragment below =
        quarters_at(n.unit(row, unit - side)).load_transposed(); // N_21' in 2 and 3
    float x[8];
    substitute(x, n, row);
    __syncwarp();
    n.unit(row, unit) = as_unit(pack_floats<half>(x));
    __syncwarp();

    const Fragment d = quarters_at(n.unit(row, unit)).load();                  // D_2 in 1 and 3
    const Fragment flipped = quarters_at(n.unit(row, unit)).load_transposed(); // D_1' in 0 and 1
    float left[4] = {}, corners[4] = {};
    multiply_narrow<half>(left, {d.pairs[1], 0, 0, d.pairs[3]}, below.pairs[2], below.pairs[3]);
    multiply_narrow<half>(corners,
                          {pack<half>(left[0], left[1]), 0, 0, pack<half>(left[2], left[3])},
                          flipped.pairs[0], flipped.pairs[1]);
#pragma unroll
    for (int i = 0; i < 2; i++) {
        const unsigned corner_row = row / WARP * WARP + i * BLOCK + row % WARP / 4 + 8;
        (&n.unit(corner_row, corner_row / BLOCK * 2).x)[row % 4] =
            pack<half>(corners[2 * i], corners[2 * i + 1]);
    }
    return strength;
}

} // namespace recurd

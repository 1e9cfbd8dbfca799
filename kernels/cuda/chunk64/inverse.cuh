// T = (I - N)^-1 in place, for the strictly lower N from store_weighted_keys(), and a verdict on
// whether the chunk can be trusted to 16-bit operands. Three warps take the block rows 1, 2 and 3.
//
// The 8 x 8 blocks on the diagonal come from substitution in fp32. With two of them, D_1 and D_2, a
// 16 x 16 block has D_2 N_21 D_1 in its corner. The other blocks follow from right to left:
//
//   T_ij = (sum over j < k <= i of T_ik N_kj) T_jj
#pragma once

#include "kernels/cuda/chunk64/chunk.cuh"

namespace recurd
{

constexpr int INVERTING_WARPS = CHUNK_BLOCKS - 1;

// T's diagonal blocks, in fp16.
struct InverseScratch {
    uint4 units[CHUNK][2];

    DEVICE uint4 &unit(unsigned row, unsigned side)
    {
        return units[row][side ^ (row / 4 % 2)];
    }

    DEVICE BlockAddress block(int index)
    {
        const unsigned lane = lane_index();
        return {shared_address(&unit(lane % 16, lane / 16)) +
                index * uint32_t(BLOCK * sizeof *units)};
    }
};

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

template <class T>
DEVICE uint4 pack_unit(const float (&x)[8])
{
    const Fragment packed = pack_floats<T>(x);
    return {packed.pairs[0], packed.pairs[1], packed.pairs[2], packed.pairs[3]};
}

// One warp inverts two diagonal blocks, a and b, a row to a lane. Beside wgmma every mma.sync waits
// its turn, so both corners go through the same two, as the halves of block-diagonal operands.
template <class T>
DEVICE void invert_diagonal(Panel &t, InverseScratch &scratch, const ChunkFactors &factors,
                            unsigned first_row, Margins &margins)
{
    const unsigned row = opaque(first_row + lane_index()), unit = row / 8, side = unit % 2;
    const auto quarters_at = [](uint4 &own) { return BlockAddress{shared_address(&own)}; };
    const float b = factors.strength[row];
    margins.add_token(b, factors.gate[row]);
    const Fragment n = quarters_at(t.unit(row, unit - side)).load_transposed(); // N_21' in 2 and 3
    float x[8], squares = -1;
    substitute(x, t, row);
#pragma unroll
    for (const float entry : x)
        squares += entry * entry;
    margins.add_squares(b, squares);

    __syncwarp();
    scratch.unit(row, side) = pack_unit<half>(x);
    t.unit(row, unit) = pack_unit<T>(x);
    if (side == 0)
        scratch.unit(row, 1) = t.unit(row, unit + 1) = {};
    __syncwarp();

    const Fragment d = quarters_at(scratch.unit(row, side)).load(); // D_2 in 1 and 3
    const Fragment flipped =
        quarters_at(scratch.unit(row, side)).load_transposed(); // D_1' in 0 and 1
    float left[4] = {}, corners[4] = {};
    multiply_narrow<half>(left, {d.pairs[1], 0, 0, d.pairs[3]}, n.pairs[2], n.pairs[3]);
    multiply_narrow<half>(corners,
                          {pack<half>(left[0], left[1]), 0, 0, pack<half>(left[2], left[3])},
                          flipped.pairs[0], flipped.pairs[1]);
#pragma unroll
    for (int i = 0; i < 2; i++) {
        const unsigned corner_row = row / WARP * WARP + i * BLOCK + row % WARP / 4 + 8;
        const float first = corners[2 * i], second = corners[2 * i + 1];
        (&scratch.unit(corner_row, 0).x)[row % 4] = pack<half>(first, second);
        (&t.unit(corner_row, corner_row / BLOCK * 2).x)[row % 4] = pack<T>(first, second);
        margins.add_squares(factors.strength[corner_row], first * first + second * second);
    }
}

// The blocks left of the diagonal in block row ROW. They replace blocks of N that later rows need,
// so `taken` is a barrier that a row passes once it has those of the earlier rows in registers.
template <class T, int ROW>
DEVICE void invert_block_row(Panel &t, InverseScratch &scratch, const ChunkFactors &factors,
                             NamedBarrier taken, Margins &margins)
{
    constexpr bool IS_LAST = ROW == CHUNK_BLOCKS - 1;
    Fragment earlier[ROW][ROW];
#pragma unroll
    for (int k = 1; k < ROW; k++)
#pragma unroll
        for (int j = 0; j < k; j++)
            earlier[k][j] = t.block(k, j).load_transposed();
    if (IS_LAST)
        taken.arrive();

    Fragment blocks[ROW + 1], typed[ROW];
    blocks[ROW] = scratch.block(ROW).load();
    float squares[2] = {};
#pragma unroll
    for (int j = ROW - 1; j >= 0; j--) {
        float sum[8] = {}, block[8] = {};
#pragma unroll
        for (int k = ROW; k > j; k--)
            multiply_transposed<half>(
                sum, blocks[k], k < ROW ? earlier[k % ROW][j] : t.block(k, j).load_transposed());
        multiply_transposed<half>(block, pack_floats<half>(sum),
                                  scratch.block(j).load_transposed());
        blocks[j] = pack_floats<half>(block);
        typed[j] = pack_floats<T>(block);
        if (IS_LAST)
            t.block(ROW, j).store(typed[j]);
#pragma unroll
        for (int i = 0; i < 8; i++)
            squares[i / 2 % 2] += block[i] * block[i];
    }
#pragma unroll
    for (int i = 0; i < 2; i++)
        margins.add_squares(factors.strength[ROW * BLOCK + fragment_row(2 * i)], squares[i]);
    if (IS_LAST)
        return;
    taken.meet();
#pragma unroll
    for (int j = 0; j < ROW; j++)
        t.block(ROW, j).store(typed[j]);
}

// Uses this barrier and the next. The last row takes longest, and the other two warps go on to the
// next chunk's diagonal meanwhile, so that chunk needs another `scratch`.
template <class T>
DEVICE void invert_chunk(Panel &t, InverseScratch &scratch, ChunkFactors &factors, int block_row,
                         int barrier_number)
{
    const NamedBarrier barrier{barrier_number, INVERTING_WARPS * WARP};
    Margins margins;
    if (block_row < 3)
        invert_diagonal<T>(t, scratch, factors, (block_row - 1) * WARP, margins);
    barrier.sync();

    const NamedBarrier taken{barrier_number + 1, INVERTING_WARPS * WARP};
    if (block_row == 3)
        invert_block_row<T, 3>(t, scratch, factors, taken, margins);
    else if (block_row == 2)
        invert_block_row<T, 2>(t, scratch, factors, taken, margins);
    else
        invert_block_row<T, 1>(t, scratch, factors, taken, margins);
    margins.add_to(factors.summary.margins);
}

} // namespace recurd

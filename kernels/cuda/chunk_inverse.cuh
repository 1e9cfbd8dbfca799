// T = (I - N)^-1 in place, for the strictly lower N from store_weighted(), and a verdict on whether
// the chunk can be trusted to 16-bit operands. Three warps take the block rows 1, 2 and 3.
//
// The diagonal blocks come from substitution in fp32, and the others from right to left:
//
//   T_ij = (sum over j < k <= i of T_ik N_kj) T_jj
#pragma once

#include "kernels/cuda/chunk.cuh"

namespace recurd
{

constexpr int INVERTING_WARPS = CHUNK_BLOCKS - 1;

// Rounding adds noise in proportion to the energy that a chunk writes. For values of unit variance,
// with b = beta |k|^2 and t the sum of squares of T's row off the diagonal, token i writes
// beta b (1 + t), and adds to the state only that less 2 beta t. Two things can go wrong:
//
//  - cancellation: most of what is written is taken back within the chunk, as with repeated keys;
//  - build-up: the state sheds old noise at the rate b (2 - b), which near b = 2 is too slow,
//  unless
//    the gates help.
//
// Both limits are linear in t, so every thread adds its share to two margins. They are set where a
// simulation in bf16 reaches an error of 0.007.
struct Margins {
    static constexpr float MOST_CANCELLATION = 6;
    static constexpr float MOST_BUILD_UP = 3.5f;
    static constexpr float SHED_PER_GATE =
        22; // 2 ln 2 for each of 16 dimensions that keys may span

    float cancellation = 0;
    float build_up = 0;

    DEVICE void add_row(const ChunkFactors &factors, int token, float t, bool with_diagonal)
    {
        const float beta = factors.beta[token], b = factors.strength[token];
        const float written = b * (t + with_diagonal);
        cancellation += beta * ((1 - 1 / MOST_CANCELLATION) * written - 2 * t);
        build_up -= b * written;
        if (with_diagonal)
            build_up += MOST_BUILD_UP * (b * (2 - b) - SHED_PER_GATE * factors.gate[token]);
    }

    // NaN fails.
    DEVICE bool hold() const
    {
        return cancellation >= 0 && build_up >= 0;
    }
};

struct InverseScratch {
    uint4 diagonal[CHUNK][2]; // the rows of T's diagonal blocks, in fp16
    float2 margins[INVERTING_WARPS];

    DEVICE uint4 &half_row(unsigned row, int side)
    {
        return diagonal[row][side ^ (row / 4 % 2)];
    }

    DEVICE uint32_t lane_address(int block)
    {
        return shared_address(&half_row(block * BLOCK + lane_index() % 16, lane_index() / 16));
    }

    DEVICE Fragment load(int block)
    {
        Fragment f;
#pragma unroll
        for (int i = 0; i < 8; i += 2)
            f.pairs[i / 2] =
                (&half_row(block * BLOCK + fragment_row(i), i / 4).x)[lane_index() % 4];
        return f;
    }
};

// One thread solves for one row of a diagonal block.
template <class T>
DEVICE void invert_diagonal_row(Panel &t, InverseScratch &scratch, const ChunkFactors &factors,
                                unsigned row, Margins &margins)
{
    const unsigned first = row / BLOCK * BLOCK;
    float x[BLOCK];
#pragma unroll
    for (int j = 0; j < BLOCK; j++)
        x[j] = row % BLOCK == j;
#pragma unroll
    for (int k = BLOCK - 1; k > 0; k--) {
        const uint4 sides[] = {t.unit(first + k, first / 8),
                               k > 8 ? t.unit(first + k, first / 8 + 1) : uint4{}};
#pragma unroll
        for (int j = 0; j < k; j++) {
            const float2 n = unpack<half>((&sides[j / 8].x)[j % 8 / 2]);
            x[j] += x[k] * (j % 2 ? n.y : n.x);
        }
    }
    float squares = -1;
#pragma unroll
    for (int j = 0; j < BLOCK; j++)
        squares += x[j] * x[j];
    margins.add_row(factors, row, squares, true);

    __syncwarp();
#pragma unroll
    for (int side = 0; side < 2; side++) {
        const Fragment exact = pack_floats<half>(x + 8 * side),
                       typed = pack_floats<T>(x + 8 * side);
        scratch.half_row(row, side) = {exact.pairs[0], exact.pairs[1], exact.pairs[2],
                                       exact.pairs[3]};
        t.unit(row, first / 8 + side) = {typed.pairs[0], typed.pairs[1], typed.pairs[2],
                                         typed.pairs[3]};
    }
}

template <class T>
DEVICE void invert_chunk(Panel &t, InverseScratch &scratch, ChunkFactors &factors, int block_row,
                         int barrier_number)
{
    const NamedBarrier barrier{barrier_number, INVERTING_WARPS * WARP};
    Margins margins;
    if (block_row < 3)
        invert_diagonal_row<T>(t, scratch, factors, opaque((block_row - 1) * WARP + lane_index()),
                               margins);
    barrier.sync();

    Fragment blocks[CHUNK_BLOCKS];
    float squares[2] = {};
#pragma unroll
    for (int j = CHUNK_BLOCKS - 1; j >= 0; j--) {
        if (j >= block_row) {
            if (j == block_row)
                blocks[j] = scratch.load(j);
            continue;
        }
        float sum[8] = {}, block[8] = {};
#pragma unroll
        for (int k = CHUNK_BLOCKS - 1; k > j; k--)
            if (k <= block_row)
                multiply_transposed<half>(sum, blocks[k], t.load_transposed(k, j));
        multiply_transposed<half>(block, pack_floats<half>(sum),
                                  Panel::load_transposed_at(scratch.lane_address(j)));
        blocks[j] = pack_floats<half>(block);
#pragma unroll
        for (int i = 0; i < 8; i++)
            squares[i / 2 % 2] += block[i] * block[i];
    }
#pragma unroll
    for (int i = 0; i < 2; i++)
        margins.add_row(factors, block_row * BLOCK + fragment_row(2 * i), squares[i], false);
    const float2 warp_margins{lane_sum(margins.cancellation), lane_sum(margins.build_up)};
    if (lane_index() == 0)
        scratch.margins[block_row - 1] = warp_margins;
    barrier.sync();

#pragma unroll
    for (int j = 0; j < CHUNK_BLOCKS - 1; j++)
        if (j < block_row)
            t.store(block_row, j,
                    pack_block<T>([&](int i) { return element_of<half>(blocks[j], i); }));
    if (block_row == 1 && lane_index() == 0) {
        Margins total;
        for (const float2 &part : scratch.margins) {
            total.cancellation += part.x;
            total.build_up += part.y;
        }
        if (!total.hold())
            factors.careful = true;
    }
}

} // namespace recurd

// T = (I - N)^-1, and the margins that say whether the chunk can be trusted to 16-bit operands.
//
// Two warps find the 16 x 16 blocks on the diagonal. The weighing group then doubles their size
// twice: with inverses X_1 and X_2 on its diagonal, a block has X_2 N_21 X_1 in its corner. All of
// that is wgmma, since beside wgmma an mma.sync waits about 130 cycles for its turn. The products
// are in fp16, and their right operands lie in the `work` panel.
#pragma once

#include "kernels/cuda/chunk64/sm90/blocks.cuh"
#include "kernels/cuda/chunk64/sm90/pipeline.cuh"

namespace recurd::hopper
{

constexpr int DIAGONAL_WARPS = CHUNK / WARP;

// For the weighing group and the diagonal warps.
DEVICE NamedBarrier inverse_barrier(BarrierNumber number)
{
    return {number, wgmma::GROUP + DIAGONAL_WARPS * WARP};
}

// Those warps call this once they have given their margins.
DEVICE bool needs_care(const ChunkFactors &factors)
{
    inverse_barrier(VERDICT_BARRIER).meet();
    return __builtin_expect(uniform(factors.verdict.needs_care()), false);
}

// By a diagonal warp.
DEVICE void begin_inverse(Tiles &tiles, ChunkFactors &factors, int warp)
{
    const int row = warp * WARP + lane_index();
    inverse_barrier(WEIGHED_BARRIER).sync();
    const float strength = invert_diagonal(tiles.work, warp * WARP);
    factors.strength[row] = strength;
    fence_for_async_reads();
    inverse_barrier(INVERTED_BARRIER).arrive();

    Margins margins;
    margins.add_token(factors.beta[row] < 0 ? NAN : strength, factors.gate[row]);
    factors.verdict.give(4 + warp, margins);
}

// All four warps take part in a product, so those that need none of it multiply by zero.
DEVICE Fragment only_if(bool needed, const Fragment &block)
{
    return needed ? block : Fragment{};
}

// Stores this warp's rows of T, and adds them to the margins.
template <class T>
DEVICE void complete_inverse(Tiles &tiles, const ChunkFactors &factors, int warp,
                             const OwnRows &rows, Margins &margins)
{
    using wgmma::multiply_block;
    using wgmma::multiply_pair;
    const auto work = [&](int row, int column) { return wgmma::block_of(tiles.work, row, column); };
    float squares[2] = {-0.25f, -0.25f}; // the four lanes of a row take away the 1 on its diagonal
    const BlockAddress first = rows.first_block(tiles.t);
    const BlockAddress first_in_work = rows.first_block(tiles.work);
    const auto keep = [&](int column, const float *block) {
        moved(first, column).store(pack_floats<T>(block));
#pragma unroll
        for (int i = 0; i < 8; i++)
            squares[i / 2 % 2] += block[i] * block[i];
    };

    // The corners of the two 32 x 32 blocks, in warps 1 and 3.
    inverse_barrier(INVERTED_BARRIER).sync();
    const Fragment own = moved(first_in_work, warp).load();
    float corner[8];
    Fragment left[2] = {only_if(warp == 1, own), only_if(warp == 3, own)};
    wgmma::complete<8>(corner, left, [&] {
        multiply_block<half>(corner, left[0], work(1, 0), false);
        multiply_block<half>(corner, left[1], work(3, 2), true);
    });
    left[0] = only_if(warp == 1, pack_floats<half>(corner));
    left[1] = only_if(warp == 3, pack_floats<half>(corner));
    wgmma::complete<8>(corner, left, [&] {
        multiply_block<half>(corner, left[0], work(0, 0), false);
        multiply_block<half>(corner, left[1], work(2, 2), true);
    });

    // The corner of the whole, in warps 2 and 3. It needs warp 1's rows, which go above the
    // diagonal.
    float wide[16];
    left[0] = warp == 2 ? own : only_if(warp == 3, pack_floats<half>(corner));
    left[1] = only_if(warp == 3, own);
    wgmma::pin(left);
    wgmma::begin();
    multiply_pair(wide, left[0], work(2, 0), false);
    multiply_pair(wide, left[1], work(3, 0), true);
    wgmma::commit();
    if (warp == 1) {
        moved(first_in_work, 2).store(pack_floats<half>(corner));
        moved(first_in_work, 3).store(own);
        fence_for_async_reads();
    }
    keep(warp ^ 1, corner);
    float diagonal[8];
#pragma unroll
    for (int i = 0; i < 8; i++)
        diagonal[i] = element_of<half>(own, i);
    keep(warp, diagonal);
    NamedBarrier{WEIGH_BARRIER, wgmma::GROUP}.sync();
    wgmma::wait();
    wgmma::pin<16>(wide);

    const float strengths[] = {factors.strength[rows.row], factors.strength[rows.row + 8]};
    left[0] = pack_floats<half>(wide);
    left[1] = pack_floats<half>(wide + 8);
    wgmma::complete<16>(wide, left, [&] {
        multiply_pair(wide, left[0], work(0, 0), false);
        multiply_pair(wide, left[1], work(1, 2), true);
    });
    keep(~warp & 2, wide);
    keep((~warp & 2) + 1, wide + 8);
    margins.add_squares(strengths[0], squares[0]);
    margins.add_squares(strengths[1], squares[1]);
}

} // namespace recurd::hopper

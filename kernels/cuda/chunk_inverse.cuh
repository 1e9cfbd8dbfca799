// T = (I - N)^-1 in place, for the strictly lower N from store_weighted(), and a verdict on whether
// the chunk can be trusted to 16-bit operands. Three warps take the block rows 1, 2 and 3.
//
// The 8 x 8 blocks on the diagonal come from substitution in fp32. Two of them, D, and the part N'
// of N between them give a 16 x 16 block, (I + D N') D. The others follow from right to left:
//
//   T_ij = (sum over j < k <= i of T_ik N_kj) T_jj
#pragma once

#include "kernels/cuda/chunk.cuh"

namespace recurd
{

constexpr int INVERTING_WARPS = CHUNK_BLOCKS - 1;

// Rounding adds noise in proportion to the energy that a chunk writes. For unit keys and values of
// unit variance, with b = beta |k|^2 and t the sum of squares of T's row off the diagonal, a token
// writes b^2 (1 + t), and adds to the state only that less 2 b t. Two things can go wrong:
//
//  - cancellation: most of what is written is taken back within the chunk, as with repeated keys;
//  - build-up: the state sheds old noise at the rate b (2 - b), which near b = 2 is too slow,
//  unless
//    the gates help.
//
// Both limits are linear in t, so every thread adds its share to two margins. They are set where a
// simulation in bf16 reaches an error of 0.007.
class Margins
{
  public:
    DEVICE void add_token(float b, float gate)
    {
        cancellation += KEPT * b * b;
        build_up += MOST_BUILD_UP * (b * (2 - b) - SHED_PER_GATE * gate) - b * b;
    }

    // For entries of that token's row.
    DEVICE void add_squares(float b, float t)
    {
        cancellation += (KEPT * b - 2) * b * t;
        build_up -= b * b * t;
    }

    // By a whole warp. NaN counts as the worst.
    DEVICE void add_to(int (&margins)[2]) const
    {
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const float share =
                fminf(fmaxf(i ? build_up : cancellation, LEAST_MARGIN), MOST_MARGIN);
            const int sum = __reduce_add_sync(ALL_LANES, __float2int_ru(share * MARGIN_UNIT));
            if (lane_index() == 0)
                asm volatile("red.shared.add.s32 [%0], %1;" ::"r"(shared_address(margins + i)),
                             "r"(sum)
                             : "memory");
        }
    }

  private:
    static constexpr float MOST_CANCELLATION = 6;
    static constexpr float KEPT = 1 - 1 / MOST_CANCELLATION;
    static constexpr float MOST_BUILD_UP = 3.5f;
    static constexpr float SHED_PER_GATE =
        22; // 2 ln 2 for each of 16 dimensions that keys may span

    float cancellation = 0;
    float build_up = 0;
};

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

// One thread solves for one row of an 8 x 8 block.
DEVICE void substitute(Panel &n, InverseScratch &scratch, unsigned row)
{
    const unsigned block = row / 8;
    float x[8];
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
    const Fragment packed = pack_floats<half>(x);
    scratch.unit(row, block % 2) = {packed.pairs[0], packed.pairs[1], packed.pairs[2],
                                    packed.pairs[3]};
}

// Adds up the squares of a block's rows, for the margins.
DEVICE void add_squares(float (&squares)[2], const float *block)
{
#pragma unroll
    for (int i = 0; i < 8; i++)
        squares[i / 2 % 2] += block[i] * block[i];
}

DEVICE void add_block_row(Margins &margins, const ChunkFactors &factors, int block_row,
                          const float (&squares)[2])
{
#pragma unroll
    for (int i = 0; i < 2; i++)
        margins.add_squares(factors.strength[block_row * BLOCK + fragment_row(2 * i)], squares[i]);
}

// One warp inverts two diagonal blocks, `first` and the next.
template <class T>
DEVICE void invert_diagonal(Panel &t, InverseScratch &scratch, const ChunkFactors &factors,
                            int first, Margins &margins)
{
    const int token = opaque(first * BLOCK + lane_index());
    margins.add_token(factors.strength[token], factors.gate[token]);
    substitute(t, scratch, token);
    __syncwarp();

    // Only the two quarters on the diagonal have been written, and of N only one other is wanted.
    const auto diagonal = [](const Fragment &f) { return Fragment{f.pairs[0], 0, 0, f.pairs[3]}; };
    float blocks[2][8] = {};
#pragma unroll
    for (int i = 0; i < 2; i++) {
        const BlockAddress d = scratch.block(first + i);
        const Fragment between{0, 0, t.block(first + i, first + i).load_transposed().pairs[2], 0};
        float left[8];
#pragma unroll
        for (int e = 0; e < 8; e++)
            left[e] = fragment_row(e) == fragment_column(e);
        multiply_transposed<half>(left, diagonal(d.load()), between);
        multiply_transposed<half>(blocks[i], pack_floats<half>(left),
                                  diagonal(d.load_transposed()));
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 2; i++) {
        scratch.block(first + i).store(pack_floats<half>(blocks[i]));
        t.block(first + i, first + i).store(pack_floats<T>(blocks[i]));
        const float own_one = lane_index() % 4 == lane_index() / 8;
        float squares[] = {-own_one, -own_one};
        add_squares(squares, blocks[i]);
        add_block_row(margins, factors, first + i, squares);
    }
}

// The blocks left of the diagonal in block row ROW.
template <class T, int ROW>
DEVICE void invert_block_row(Panel &t, InverseScratch &scratch, const ChunkFactors &factors,
                             Fragment (&typed)[CHUNK_BLOCKS - 1], Margins &margins)
{
    Fragment blocks[ROW + 1];
    blocks[ROW] = scratch.block(ROW).load();
    float squares[2] = {};
#pragma unroll
    for (int j = ROW - 1; j >= 0; j--) {
        float sum[8] = {}, block[8] = {};
#pragma unroll
        for (int k = ROW; k > j; k--)
            multiply_transposed<half>(sum, blocks[k], t.block(k, j).load_transposed());
        multiply_transposed<half>(block, pack_floats<half>(sum),
                                  scratch.block(j).load_transposed());
        blocks[j] = pack_floats<half>(block);
        typed[j] = pack_floats<T>(block);
        add_squares(squares, block);
    }
    add_block_row(margins, factors, ROW, squares);
}

template <class T>
DEVICE void invert_chunk(Panel &t, InverseScratch &scratch, ChunkFactors &factors, int block_row,
                         int barrier_number)
{
    const NamedBarrier barrier{barrier_number, INVERTING_WARPS * WARP};
    Margins margins;
    if (block_row < 3)
        invert_diagonal<T>(t, scratch, factors, 2 * (block_row - 1), margins);
    barrier.sync();

    Fragment blocks[CHUNK_BLOCKS - 1] = {};
    if (block_row == 3)
        invert_block_row<T, 3>(t, scratch, factors, blocks, margins);
    else if (block_row == 2)
        invert_block_row<T, 2>(t, scratch, factors, blocks, margins);
    else
        invert_block_row<T, 1>(t, scratch, factors, blocks, margins);
    barrier.sync();

#pragma unroll
    for (int j = 0; j < CHUNK_BLOCKS - 1; j++)
        if (j < block_row)
            t.block(block_row, j).store(blocks[j]);
    margins.add_to(factors.summary.margins);
}

} // namespace recurd

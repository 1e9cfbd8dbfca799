// A chunk on which 16-bit operands would lose too much (margins.cuh), or overflow.
//
// Q, K and V are exact as they came, and every other operand is split into a high and a low part.
// T itself would need more than two parts, so U is found 16 tokens at a time, from R = V - e^G K S,
// N and the diagonal blocks of T:
//
//   U_b = T_bb (R_b + sum over j < b of N_bj U_j)
//
// An error in one block of U then acts on the later ones as it does on the state. The weighing
// group supplies those blocks and P's in bf16, which cannot overflow.
//
// An overflow of fp16 comes to light only in the advancing groups, when the chunk has its plain T
// and P. Those then serve, with operands that are scaled into range.
#pragma once

#include "kernels/cuda/chunk64/sm90/blocks.cuh"
#include "kernels/cuda/chunk64/sm90/pipeline.cuh"
#include "kernels/cuda/primitives/split_block.cuh"

namespace recurd::hopper
{

// A block in two parts, as left operands.
template <class Operand>
struct Parts {
    Operand high, low;
};

// Two ways to split `factor` times a block, after which products may start.
struct SplitInRegisters {
    template <class T>
    DEVICE Parts<Fragment> of(const float *x, float factor = 1) const
    {
        const SplitBlock<T> split(x, factor);
        Fragment parts[] = {split.high, split.low};
        wgmma::pin(parts);
        wgmma::begin();
        return {parts[0], parts[1]};
    }
};

// For a group that has no registers to spare. The halves of the panel take turns.
struct SplitInPanel {
    Panel &panel;
    NamedBarrier barrier;
    int warp;
    int column = 0;

    template <class T>
    DEVICE Parts<wgmma::Operand> of(const float *x, float factor = 1)
    {
        const SplitBlock<T> split(x, factor);
        column ^= 2;
        wgmma::wait<1>();
        const BlockAddress first = {uint32_t(opaque(panel.block(warp, 0).own))};
        moved(first, column).store(split.high);
        moved(first, column + 1).store(split.low);
        fence_for_async_reads();
        barrier.sync();
        wgmma::begin();
        return {wgmma::block_of(panel, 0, column), wgmma::block_of(panel, 0, column + 1)};
    }
};

// N's diagonal blocks in fp32.
struct alignas(16) DiagonalBlocks {
    float rows[CHUNK][BLOCK];

    // By the warp that has the block as accumulators.
    DEVICE void store(int block, const float (&n)[8])
    {
#pragma unroll
        for (int i = 0; i < 8; i += 2)
            reinterpret_cast<float2 &>(
                rows[block * BLOCK + fragment_row(i)][fragment_column(i)]) = {n[i], n[i + 1]};
    }

    // One thread finds that row of T within its block, by substitution.
    DEVICE void solve(float (&x)[BLOCK], unsigned row) const
    {
#pragma unroll
        for (int j = 0; j < BLOCK; j++)
            x[j] = row % BLOCK == j;
#pragma unroll
        for (int k = BLOCK - 1; k > 0; k--) {
            const auto *quads = reinterpret_cast<const float4 *>(rows[row / BLOCK * BLOCK + k]);
#pragma unroll
            for (int j = k - 1; j >= 0; j--) {
                const float4 quad = quads[j / 4];
                x[j] += x[k] * (&quad.x)[j % 4];
            }
        }
    }
};

// The blocks on and below the diagonal of two matrices, each in two parts. They take the place of
// the panels t, p and work, which count as 12 block rows here.
//
// A product takes a whole block column, or a whole block row. What it finds above the diagonal
// spoils only sums that have been used up by then.
class SplitWeights
{
  public:
    enum Matrix {
        INVERSE,
        OUTPUTS
    }; // N with T's blocks on its diagonal, and P

    // A summary has no P, and goes backward.
    DEVICE SplitWeights(Tiles &tiles, bool backward) : tiles(tiles), backward(backward)
    {
    }

    // A weighing warp stores a block of its row. One on N's diagonal awaits store_diagonal().
    DEVICE void store(Matrix matrix, int row, int column, const float (&x)[8]) const
    {
        const SplitBlock<bf16> split(x);
        const int2 high = place(matrix, row, column, false), low = place(matrix, row, column, true);
        if (matrix == INVERSE && column == row) {
            diagonal().store(column, x);
        } else if (column <= row) {
            tiles.t.block(high.x, high.y).store(split.high);
            tiles.t.block(low.x, low.y).store(split.low);
        }
    }

    // One thread stores a row of T's diagonal blocks.
    DEVICE void store_diagonal(unsigned row) const
    {
        float x[BLOCK];
        diagonal().solve(x, row);
#pragma unroll
        for (int side = 0; side < 2; side++) {
            const SplitBlock<bf16> split(x + 8 * side);
#pragma unroll
            for (const bool low : {false, true}) {
                const int2 at = place(INVERSE, row / BLOCK, row / BLOCK, low);
                tiles.t.unit(at.x * BLOCK + row % BLOCK, 2 * at.y + side) =
                    as_unit(low ? split.low : split.high);
            }
        }
    }

    // u = x T_bb' or, going backward, u = x T_bb.
    template <bool BACKWARD, class Operand>
    DEVICE void solve_block(float (&u)[8], const Parts<Operand> &x, int block) const
    {
#pragma unroll
        for (int term = 0; term < 3; term++)
            wgmma::multiply_block<bf16, !BACKWARD>(
                u, term == 0 ? x.low : x.high, operand(INVERSE, block, block, term == 1), term > 0);
        wgmma::commit();
        wgmma::wait();
        wgmma::pin<8>(u);
    }

    // Starts sums += u B', where B is a block column of the matrix. Going backward, it starts
    // sums += u B with a block row.
    template <bool BACKWARD, class Operand>
    DEVICE void spread(float *sums, const Parts<Operand> &u, Matrix matrix, int block) const
    {
#pragma unroll
        for (int term = 0; term < 3; term++) {
            const Operand &part = term == 0 ? u.low : u.high;
            if constexpr (BACKWARD)
                wgmma::multiply<bf16>(sums, part, operand(matrix, block, 0, term == 1), true);
            else
                wgmma::multiply_transposed<bf16>(sums, part, operand(matrix, 0, block, term == 1),
                                                 true);
        }
        wgmma::commit();
    }

  private:
    // The block row and column in which a block lies. The first two rows are diagonal()'s. Going
    // forward, the low parts' columns fill the space above the diagonal of the high parts.
    DEVICE int2 place(Matrix matrix, int row, int column, bool low) const
    {
        const int first = 2 + matrix * (CHUNK_BLOCKS + 1);
        return !low       ? int2{first + 1 + row, column}
               : backward ? int2{first + 1 + CHUNK_BLOCKS + row, column}
                          : int2{first + row - column, CHUNK_BLOCKS - 1 - column};
    }

    DEVICE wgmma::Operand operand(Matrix matrix, int row, int column, bool low) const
    {
        const int2 at = place(matrix, row, column, low);
        return wgmma::block_of(tiles.t, at.x, at.y);
    }

    DEVICE DiagonalBlocks &diagonal() const
    {
        return reinterpret_cast<DiagonalBlocks &>(tiles.t);
    }

    Tiles &tiles;
    const bool backward;
};

// By a factor of a Range, which is nearly always 1.
template <class T, int COUNT>
DEVICE void rescale(float *x, float factor)
{
    if (IS_HALF<T> && __any_sync(ALL_LANES, factor != 1)) {
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            x[i] *= factor;
        wgmma::pin<COUNT>(x);
    }
}

// A block of x T' or, going backward, of x T, for the plain fp16 T and x of any size.
template <bool BACKWARD, class Split>
DEVICE void solve_in_range(Split &split, float (&u)[8], const float *x, const Panel &t, int block)
{
    float sums[8];
    const int first = BACKWARD ? block : 0, end = BACKWARD ? CHUNK_BLOCKS : block + 1;
    const Range<half> range(largest_magnitude<32>([&](int i) { return x[i]; }));
#pragma unroll
    for (int other = first; other < end; other++) {
        wgmma::multiply_block<half, !BACKWARD>(
            sums, split.template of<half>(x + 8 * other, range.down).high,
            wgmma::block_of(t, max(block, other), min(block, other)), other > first);
        wgmma::commit();
        wgmma::wait();
        wgmma::pin<8>(sums);
    }
#pragma unroll
    for (int i = 0; i < 8; i++)
        u[i] = range.up * sums[i];
}

// Starts sums += x Y, for a block x of any size. multiply(part) issues the product of one part.
template <class T, int COUNT, class Split, class Multiply>
DEVICE void add_in_parts(Split &split, float *sums, const float *x, Multiply multiply)
{
    const Range<T> range(largest_magnitude<8>([&](int i) { return x[i]; }));
    rescale<T, COUNT>(sums, range.down);
    const auto parts = split.template of<T>(x, range.down);
    multiply(parts.low);
    multiply(parts.high);
    wgmma::commit();
    if constexpr (IS_HALF<T>) {
        wgmma::wait();
        wgmma::pin<COUNT>(sums);
        rescale<T, COUNT>(sums, range.up);
    }
}

// The same for 16 rows of Y with 128 columns, and each of x's columns times its factor.
template <class T, class Split, class Factor>
DEVICE void add_rows(Split &split, FragmentState<T, DIM> &sums, const float *x, Factor factor,
                     wgmma::Operand y)
{
    float scaled[8];
#pragma unroll
    for (int i = 0; i < 8; i++)
        scaled[i] = factor(i) * x[i];
    add_in_parts<T, 64>(split, sums.s, scaled,
                        [&](const auto &part) { wgmma::multiply_add<T>(sums.s, part, y); });
}

} // namespace recurd::hopper

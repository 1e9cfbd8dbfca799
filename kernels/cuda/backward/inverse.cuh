// T = (I - N)^-1 for a block of 16 rows, and the margins that say whether 16-bit operands will do.
#pragma once

#include "kernels/cuda/backward/margins.cuh"
#include "kernels/cuda/backward/tile.cuh"
#include "kernels/cuda/primitives/margins.cuh"

namespace recurd::gradients
{

// A warp's block. The last two are of a lane's two rows, and the same in all four lanes.
struct BlockSystem {
    float n[8];
    float strength[2]; // -a . b
    float gate[2];     // the mildest, to base 2
};

// A warp's, in shared memory.
class Inverter
{
  public:
    DEVICE void invert(const BlockSystem &system, bool tied, int block, Tile &t,
                       ChunkMargins &margins)
    {
        // MEMORY holds if the rows' gates, none counted as below STEEPEST, average at least
        // ALLOWED.
        constexpr float STEEPEST = -8, ALLOWED = -2;
        if (lane_index() < 2)
            sums[lane_index()] = 0;
        substitute(system, tied, t).add_to(sums);
        const float memory = lane_sum<4>(fmaxf(system.gate[0], STEEPEST) +
                                         fmaxf(system.gate[1], STEEPEST) - 2 * ALLOWED);
        __syncwarp();
        if (lane_index() < MEMORY)
            margins.of_block[lane_index()][block] = sums[lane_index()];
        if (lane_index() == MEMORY)
            margins.of_block[MEMORY][block] = tied ? 0 : memory;
    }

  private:
    // In fp32, a column to a lane. Unless `tied`, only the even rows feed on the state.
    DEVICE Margins substitute(const BlockSystem &system, bool tied, Tile &t)
    {
        Margins shares;
#pragma unroll
        for (int i = 0; i < 8; i++)
            n[fragment_row(i)][fragment_column(i)] = system.n[i];
#pragma unroll
        for (int i = 0; i < 2; i++)
            if (lane_index() % 4 == 0) {
                strengths[fragment_row(2 * i)] = system.strength[i];
                shares.add_token(system.strength[i], system.gate[i]);
            }
        __syncwarp();
        const int column = lane_index();
        if (column >= BLOCK)
            return shares;
        float x[BLOCK];
#pragma unroll
        for (int row = 0; row < BLOCK; row++) {
            x[row] = row == column;
#pragma unroll
            for (int k = 0; k < row; k++)
                x[row] = fmaf(n[row][k], x[k], x[row]);
            t.element(row, column) = pack<bf16>(x[row], 0);
            if (row > column && (tied || column % 2 == 0))
                shares.add_squares(strengths[row], x[row] * x[row]);
        }
        return shares;
    }

    alignas(16) float n[BLOCK][BLOCK];
    float strengths[BLOCK];
    int sums[2]; // of CANCELLATION and BUILD_UP
};

} // namespace recurd::gradients

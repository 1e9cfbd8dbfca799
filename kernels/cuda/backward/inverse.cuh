// T = (I - N)^-1 for a block of 16 rows, and the margins that say whether 16-bit operands will do.
#pragma once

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

// In shared memory, for a chunk's four warps.
class Inverter
{
  public:
    // By all of them. Errors add up over a sequence as the margins do, so a few poor chunks do not
    // decide.
    DEVICE void invert(const Pass &pass, int sequence, int head, const BlockSystem &system, Tile &t)
    {
        if (threadIdx.x < 2)
            margins[threadIdx.x] = 0;
        __syncthreads();
        substitute(system, pass.call.tied, t).add_to(margins);
        __syncthreads();
        long long *sums = pass.margins + 2 * (sequence * pass.call.shape.value_heads + head);
        if (threadIdx.x < 2)
            atomicAdd(reinterpret_cast<unsigned long long *>(sums) + threadIdx.x,
                      static_cast<long long>(margins[threadIdx.x]));
    }

  private:
    // In fp32, a column to a lane. Unless `tied`, only the even rows feed on the state.
    DEVICE Margins substitute(const BlockSystem &system, bool tied, Tile &t)
    {
        auto &[n, strengths] = blocks[threadIdx.x / WARP];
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

    struct alignas(16) {
        float n[BLOCK][BLOCK], strengths[BLOCK];
    } blocks[CHUNK_BLOCKS];
    int margins[2];
};

} // namespace recurd::gradients

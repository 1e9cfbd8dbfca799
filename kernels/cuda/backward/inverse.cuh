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

// Where keys span only r of the K directions, nothing but the gates holds the state's gradient down
// in the others, and its rounding spills into dE. For a head that remembers L rows, that error is
// about 0.002 sqrt(L / r). The squares of a row of T add up to about 7.5 b^2 / r, so this is the
// most that they may, as a lane's share: with keys that span most directions, or a memory that is
// short.
DEVICE float allowed_squares(const backward_call &call, int sequence, const BlockSystem &system)
{
    constexpr float EARLIER_ROWS = (BLOCK - 1) / 2.0f, LEAST_SPAN = 0.4f;
    const bool has_slack = call.inputs[OP_Q].dtype == RECURD_BF16 && !call.channel_gates;
    const float rows_per_direction = has_slack ? 50 : 12;
    const float by_length = 1.0f / whole_sequence(&call, sequence, call.steps).count;
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 2; i++) {
        const float forgetting = by_length - 2 * float(M_LN2) * system.gate[i];
        const float inverse_rank =
            fmaxf(1 / (LEAST_SPAN * call.shape.key_dim), rows_per_direction * forgetting);
        sum += EARLIER_ROWS * system.strength[i] * system.strength[i] * fminf(inverse_rank, 1);
    }
    return sum / 4;
}

// In shared memory, for a chunk's four warps.
class Inverter
{
  public:
    // By all of them. Errors add up over a sequence as the margins do, so a few poor chunks do not
    // decide.
    DEVICE void invert(const Pass &pass, int sequence, int head, const BlockSystem &system, Tile &t)
    {
        if (threadIdx.x < MARGINS)
            margins[threadIdx.x] = 0;
        __syncthreads();
        float squares = 0;
        substitute(system, pass.call.tied, t, squares).add_to(reinterpret_cast<int(&)[2]>(margins));
        const float spread = lane_sum(allowed_squares(pass.call, sequence, system) - squares);
        if (lane_index() == 0)
            atomicAdd(&margins[2], __float2int_ru(fmaxf(spread, LEAST_MARGIN) * MARGIN_UNIT));
        __syncthreads();
        long long *sums = pass.margins + MARGINS * (sequence * pass.call.shape.value_heads + head);
        if (threadIdx.x < MARGINS)
            atomicAdd(reinterpret_cast<unsigned long long *>(sums) + threadIdx.x,
                      static_cast<long long>(margins[threadIdx.x]));
    }

  private:
    // In fp32, a column to a lane. Unless `tied`, only the even rows feed on the state.
    DEVICE Margins substitute(const BlockSystem &system, bool tied, Tile &t, float &squares)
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
            if (row > column && (tied || column % 2 == 0)) {
                shares.add_squares(strengths[row], x[row] * x[row]);
                squares += x[row] * x[row];
            }
        }
        return shares;
    }

    struct alignas(16) {
        float n[BLOCK][BLOCK], strengths[BLOCK];
    } blocks[CHUNK_BLOCKS];
    int margins[MARGINS];
};

} // namespace recurd::gradients

// The gated delta rule on a chunk of 64 tokens: the algebra of the Hopper kernel in sm90/.
//
// With the tokens as rows of Q, K and V; G the running sum of g; and * elementwise:
//
//   W_ij = e^(G_i - G_j) beta_j, for j <= i                    weights.cuh
//   P    = W * (Q K')
//   T    = (I + strictly_lower(W * (K K')))^-1                 diagonal.cuh, sm90/inverse.cuh
//
//   U    = T (V - diag(e^G) K S)                               sm90/delta.cuh
//   O    = scale (diag(e^G) Q S + P U)
//   S    = e^(G_63) S + K' diag(W_63j) U
//
// The first three do not involve S, so they can run ahead. Beta sits in W's columns, which leaves T
// an exact unit diagonal. Q and K stay as they came: an L2 norm is a factor per token, applied in
// fp32 through W and the other factors. Rows past a sequence's end are zero, with g = beta = 0.
//
// Without a delta term, as in simple GLA and Mamba2, U is V and there is no T.
#pragma once

#include "kernels/cuda/primitives/gates.cuh"
#include "kernels/cuda/primitives/launch.cuh"
#include "kernels/cuda/primitives/margins.cuh"

namespace recurd
{

constexpr int CHUNK_BLOCKS = CHUNK / BLOCK;

// `scale` could flush an fp16 P to zero, so there it waits for the outputs; in bf16 it goes into P.
template <class T>
constexpr bool SCALES_LAST = IS_HALF<T>;

// Block column `column` of a panel, given the first in that block row.
DEVICE BlockAddress moved(BlockAddress first, int column)
{
    return {first.own ^ column * BLOCK * 2};
}

// A lane's places in its warp's block row. They pass through a shuffle, since ptxas would otherwise
// work them out from the thread's index at every use, and reading that is slow beside wgmma.
class OwnRows
{
  public:
    DEVICE OwnRows(const Panel &any, int warp)
        : row(kept(warp * BLOCK + fragment_row(0))), quad(kept(lane_index() % 4)),
          block_offset(kept(any.block(warp, 0).own - shared_address(&any)))
    {
    }

    DEVICE BlockAddress first_block(const Panel &panel) const
    {
        return {shared_address(&panel) + block_offset};
    }

    int row;  // the first of the lane's two
    int quad; // its place among the four lanes of that row

  private:
    DEVICE static int kept(int x)
    {
        return __shfl_sync(ALL_LANES, x, lane_index());
    }

    uint32_t block_offset;
};

// 64 channels of K and of Q.
struct KeyPanels {
    Panel k;
    Panel q;
};

// A number per token, ordered so that one load gives a lane those of its four columns of a block.
class alignas(16) PerToken
{
  public:
    struct Columns {
        float4 quad;

        // For a fragment's element `index`.
        DEVICE float operator[](int index) const
        {
            return (&quad.x)[(index & 1) + (index & 4) / 2];
        }
    };

    struct Row {
        Columns blocks[CHUNK_BLOCKS];
    };

    DEVICE float &operator[](int token)
    {
        return values[(token & 49) | (token & 6) << 1 | (token & 8) >> 2];
    }

    DEVICE Columns of_block(int block, int quad = lane_index() % 4) const
    {
        return {reinterpret_cast<const float4 *>(values)[block * 4 + quad]};
    }

    DEVICE Row row() const
    {
        return {of_block(0), of_block(1), of_block(2), of_block(3)};
    }

  private:
    float values[CHUNK];
};

// Each warp's sums of Margins, in fixed point.
struct alignas(16) Verdict {
    static constexpr int WARPS = 6;

    int2 sums[WARPS];

    DEVICE void give(int warp, const Margins &margins)
    {
        const int2 own = margins.sums();
        if (lane_index() == 0)
            sums[warp] = {own.x >> 1, own.y >> 1}; // so that the total fits
    }

    DEVICE bool needs_care() const
    {
        int2 total{};
#pragma unroll
        for (const int2 &own : sums)
            total = {total.x + own.x, total.y + own.y};
        return (total.x | total.y) < 0;
    }
};

// Logarithms are to base 2. r is a token's L2 norm factor, or 1.
struct ChunkFactors {
    // From SummedGates.
    float gate[CHUNK];
    float gate_sum[CHUNK];
    float beta[CHUNK];

    // From scale_tokens(). s is `scale`, or 1 if that comes last.
    float2 rows[CHUNK];  // G + log r_k, and what turns a row of W into P's: s r_q / r_k
    PerToken column_log; // G - log(|beta| r_k)
    PerToken key_read;   // e^G r_k, on K S
    PerToken query_read; // e^G s r_q, on Q S
    PerToken write;      // e^(G_63 - G) beta r_k, on U in the update

    // From the inverse.
    float strength[CHUNK]; // beta |k|^2
    Verdict verdict;

    struct alignas(8) Summary {
        float decay; // e^(G_63)
        int careful; // 16-bit operands would lose too much

        // By a whole warp, of which any lane may have the cause.
        DEVICE void demand_care_if(bool cause)
        {
            if (__any_sync(ALL_LANES, cause) && lane_index() == 0)
                atomicOr(&careful, 1);
        }
    } summary;
};

// One warp reads and sums a chunk's gates, two tokens to a lane.
struct SummedGates {
    float2 log, sum, beta;

    DEVICE static SummedGates of(Gate first, Gate second)
    {
        const float2 log{gate_log2(first.g), gate_log2(second.g)};
        const float sum = running_sum(log.x + log.y);
        return {log, {sum - log.y, sum}, {first.beta, second.beta}};
    }

    DEVICE void store(ChunkFactors &factors) const
    {
        const int lane = lane_index();
        reinterpret_cast<float2 *>(factors.gate)[lane] = log;
        reinterpret_cast<float2 *>(factors.gate_sum)[lane] = sum;
        reinterpret_cast<float2 *>(factors.beta)[lane] = beta;
        if (lane == 0)
            factors.summary = {};
    }
};

class ChunkGates
{
  public:
    // Starts the loads. `rows` may be anything; at most 64 count.
    DEVICE ChunkGates(const GateReader &reader, int first_token, int rows)
        : present(rows - 2 * lane_index())
    {
#pragma unroll
        for (int i = 0; i < 2; i++)
            raw[i] =
                i < present ? reader.fetch(first_token + 2 * lane_index() + i) : GateReader::Raw{};
    }

    DEVICE SummedGates summed(const GateReader &reader) const
    {
        const auto gate = [&](int i) { return i < present ? reader.convert(raw[i]) : Gate{}; };
        return SummedGates::of(gate(0), gate(1));
    }

  private:
    int present;
    GateReader::Raw raw[2];
};

} // namespace recurd

// The gated delta rule on a chunk of 64 tokens: the algebra of the Hopper kernel in sm90/.
//
// With the tokens as rows of Q, K and V; G the running sum of g; and * elementwise:
//
//   W_ij = e^(G_i - G_j) beta_j, for j <= i                    weights.cuh
//   P    = W * (Q K')
//   T    = (I + strictly_lower(W * (K K')))^-1                 inverse.cuh
//
//   U    = T (V - diag(e^G) K S)                               sm90/advance.cuh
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

    DEVICE Columns of_block(int block) const
    {
        return {reinterpret_cast<const float4 *>(values)[block * 4 + lane_index() % 4]};
    }

    DEVICE Row row() const
    {
        return {of_block(0), of_block(1), of_block(2), of_block(3)};
    }

  private:
    float values[CHUNK];
};

// Logarithms are to base 2. r is a token's L2 norm factor, or 1.
struct ChunkFactors {
    // From SummedGates.
    float gate[CHUNK];
    float gate_sum[CHUNK];
    float beta[CHUNK];

    // From scale_tokens(). s is `scale`, or 1 if that comes last.
    float key_scale[CHUNK];   // r_k
    float query_scale[CHUNK]; // r_q
    float strength[CHUNK];    // beta |k|^2
    float2 rows[CHUNK];       // G + log r_k, and what turns a row of W into P's: s r_q / r_k
    PerToken column_log;      // G - log(beta r_k)
    PerToken key_read;        // e^G r_k, on K S
    PerToken query_read;      // e^G s r_q, on Q S
    PerToken write;           // e^(G_63 - G) beta r_k, on U in the update

    struct alignas(16) Summary {
        float decay;    // e^(G_63)
        int margins[2]; // see Margins; in fixed point, so that their sums have no order

        // 16-bit operands would lose too much, so take the chunk as careful.cuh does.
        DEVICE bool careful() const
        {
            return (margins[0] | margins[1]) < 0;
        }

        // By a whole warp, of which any lane may have the cause.
        DEVICE void demand_care_if(bool cause)
        {
            if (__any_sync(ALL_LANES, cause) && lane_index() == 0)
                atomicAdd(&margins[0], int(LEAST_MARGIN * MARGIN_UNIT));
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

// The gradients of a chunk's g and beta, from the sums that the groups of chunks.cuh find. One warp
// does it, two rows to a lane.
#pragma once

#include "kernels/cuda/backward/margins.cuh"
#include "kernels/cuda/backward/sm90/items.cuh"

namespace recurd::gradients::sm90
{

// A gate gets what passes the whole chunk, the reads from its row on, and the writes before it.
struct GateTerms {
    float reads[2] = {}, writes[2], d_beta[2], through = 0, squares = 0;

    template <bool DELTA>
    DEVICE void gather(const Exchange &exchange, const RowFactors &factors)
    {
        constexpr float LEAST_BETA = 1e-6f;
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const int row = 2 * lane_index() + i;
            const float beta = factors.beta.of[row], key = factors.key.of[row];
            float column = 0, own_token = 0;
#pragma unroll
            for (int side = 0; side < 1 + DELTA; side++) {
#pragma unroll
                for (const PerRow &share : exchange.of[side].columns)
                    column += share.of[row];
                own_token += exchange.of[side].own_token.of[row];
                reads[i] += exchange.of[side].reads.of[row];
            }
            reads[i] -= beta * key * column;
            writes[i] = beta * exchange.writes.of[row];
            // beta times its gradient is also dE . e, to which the rounding of dS adds nothing.
            d_beta[i] = DELTA && fabsf(beta) > LEAST_BETA
                            ? __fdividef(exchange.diagonal.of[row], beta)
                            : key * (column + own_token) + exchange.writes.of[row];
        }
        const float decay = fast_exp2(factors.gate_sum.of[CHUNK_ROWS - 1]);
#pragma unroll
        for (int warp = 0; warp < GROUP_WARPS; warp++) {
            const Findings &findings = exchange.of[warp / CHUNK_BLOCKS];
            through += decay * findings.through[warp % CHUNK_BLOCKS];
            if (DELTA)
                squares += decay * decay * findings.squares[warp % CHUNK_BLOCKS];
        }
    }
};

template <bool DELTA>
DEVICE void differentiate_gates(const Pass &pass, Exchange &exchange, const Item &item,
                                unsigned turn)
{
    GateTerms terms;
    exchange.full.wait(turn % 2);
    terms.gather<DELTA>(exchange, item.factors);
    exchange.free.arrive_as_warp();

    const auto before = [](float x) {
        const float sum = __shfl_up_sync(ALL_LANES, running_sum(x), 1);
        return lane_index() > 0 ? sum : 0;
    };
    const auto mirrored = [](float x) { return __shfl_xor_sync(ALL_LANES, x, WARP - 1); };
    const float others = terms.through + before(terms.writes[0] + terms.writes[1]) +
                         mirrored(before(mirrored(terms.reads[0] + terms.reads[1]))) +
                         terms.reads[1];

    // Each term of S . dS is off by about 0.0023, so the margin allows the gates an error of 0.019.
    constexpr float ALLOWED = 64;
    float margin = 0;
#pragma unroll
    for (int i = 0; i < 2; i++)
        if (const int row = 2 * lane_index() + i; row < item.chunk.count) {
            const float d_gate = others + (i ? terms.writes[0] : terms.reads[0]);
            *factor_gradients_at(&pass.call, item.chunk.first + row, item.head,
                                 0) = {d_gate, terms.d_beta[i]};
            margin += ALLOWED * d_gate * d_gate - terms.squares;
        }
    if (const float sum = lane_sum(margin); DELTA && lane_index() == 0)
        ChunkMargins::find(pass, item.number, item.head).of_part[0] =
            pass.call.inputs[OP_G].data ? sum : 0;
}

} // namespace recurd::gradients::sm90

// A block makes the record of one chunk and value head. Warp w has the rows of block w.
#pragma once

#include "kernels/cuda/backward/inverse.cuh"
#include "kernels/cuda/backward/sm90/chunk.cuh"

namespace recurd::gradients::sm90
{

struct Preparation {
    Keys keys;
    RowFactors rows;
    PerRow gates;
    Inverter inverter;

    // By one warp, two rows to a lane.
    DEVICE void find_factors(const backward_call &call, piece chunk, int head, ChunkRecord &record)
    {
        const int first = 2 * lane_index();
        row_factors own[2];
#pragma unroll
        for (int i = 0; i < 2; i++) {
            own[i] = first + i < chunk.count
                         ? call.factors[factors_index(&call, chunk.first + first + i, head)]
                         : row_factors{0, 1};
            own[i].g = gate_log2(own[i].g);
        }
        const float through_own = running_sum(own[0].g + own[1].g),
                    whole = __shfl_sync(ALL_LANES, through_own, WARP - 1);
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const int row = first + i;
            const float sum = i ? through_own : through_own - own[1].g, kept = fast_exp2(sum);
            gates.of[row] = own[i].g;
            rows.gate_sum.of[row] = record.rows.gate_sum.of[row] = sum;
            rows.q.of[row] = record.rows.q.of[row] = own[i].q;
            rows.key.of[row] = record.rows.key.of[row] = own[i].key;
            rows.beta.of[row] = record.rows.beta.of[row] = own[i].beta;
            record.scan.read_q.of[row] = kept * own[i].q;
            record.scan.read_a.of[row] = -kept * own[i].key;
            record.scan.write.of[row] = fast_exp2(whole - sum) * own[i].beta * own[i].key;
        }
        if (lane_index() == 0)
            record.scan.decay = fast_exp2(whole);
    }

    template <bool DELTA>
    DEVICE void run(const Pass &pass)
    {
        const backward_call &call = pass.call;
        const int number = blockIdx.x / call.shape.value_heads,
                  head = blockIdx.x % call.shape.value_heads, warp = warp_index();
        await_earlier_kernels();
        const piece chunk = find_piece(&call, number, call.steps, CHUNK_ROWS);
        if (chunk.count == 0)
            return;
        ChunkRecord &record = ChunkRecord::find(pass, number, head);
        fetch_rows<THREADS, KEY_PANELS>(keys.q, call, &step_views::q, chunk, head / call.group);
        fetch_rows<THREADS, KEY_PANELS>(keys.k, call, &step_views::b, chunk, head / call.group);
        if (warp == 0)
            find_factors(call, chunk, head, record);
        await_copies();
        share_copies(THREADS);

        float qk[CHUNK_BLOCKS][8], kk[CHUNK_BLOCKS][8] = {};
        wgmma::begin();
        multiply_keys(*qk, keys.q, keys.k);
        if (DELTA)
            multiply_keys(*kk, keys.k, keys.k);
        wgmma::commit();
        wgmma::wait();
        wgmma::pin<32>(*qk);
        wgmma::pin<32>(*kk);

        BlockSystem system{};
        const auto of_row = [&](const PerRow &numbers, int index) {
            return numbers.of[warp * BLOCK + fragment_row(index)];
        };
#pragma unroll
        for (int block = 0; block < CHUNK_BLOCKS; block++) {
            if (block > warp)
                continue;
            const auto sums = rows.gate_sum.columns(block), key = rows.key.columns(block),
                       beta = rows.beta.columns(block);
            float p[8];
#pragma unroll
            for (int i = 0; i < 8; i++) {
                const int below = below_diagonal(warp, block, i);
                const float weight =
                    below >= 0 ? fast_exp2(of_row(rows.gate_sum, i) - sums[i]) * key[i] * beta[i]
                               : 0;
                const float overlap = kk[block][i] * weight * of_row(rows.key, i);
                p[i] = qk[block][i] * weight * of_row(rows.q, i);
                system.n[i] = below > 0 ? -overlap : 0;
                system.strength[i / 2 % 2] += below == 0 ? overlap : 0;
            }
            record.p.block(warp, block).write(pack_floats<bf16>(p));
            if (DELTA && block < warp)
                record.solver.block(warp, block).write(pack_floats<bf16>(system.n));
        }
        if constexpr (DELTA) {
#pragma unroll
            for (int i = 0; i < 2; i++) {
                system.strength[i] = lane_sum<1, 4>(system.strength[i]);
                system.gate[i] = of_row(gates, 2 * i);
            }
            inverter.invert(pass, chunk.sequence, head, system, record.solver.block(warp, warp));
        }
    }
};

} // namespace recurd::gradients::sm90

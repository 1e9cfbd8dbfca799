// A block makes the records of one chunk, for value heads that share their keys. Warp w has the
// rows of block w.
#pragma once

#include "kernels/cuda/backward/inverse.cuh"
#include "kernels/cuda/backward/sm90/chunk.cuh"

namespace recurd::gradients::sm90
{

// What a head's rows are weighed by.
struct HeadFactors {
    RowFactors rows;
    PerRow gates;

    // By one warp, two rows to a lane.
    DEVICE void find(const backward_call &call, piece chunk, int head, ChunkRecord &record)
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
            record.scan.factors.read_q.of[row] = kept * own[i].q;
            record.scan.factors.read_a.of[row] = -kept * own[i].key;
            record.scan.factors.write.of[row] = fast_exp2(whole - sum) * own[i].beta * own[i].key;
        }
        if (lane_index() == 0)
            record.scan.factors.decay = fast_exp2(whole);
    }
};

class Preparation
{
  public:
    template <bool DELTA>
    DEVICE void run(const Pass &pass, const Maps &maps)
    {
        const backward_call &call = pass.call;
        const int warp = warp_index();
        if (threadIdx.x == 0)
            loaded.init(1);
        fence_for_async_reads();
        __syncwarp();
        await_earlier_kernels();
        const auto [chunk, number, first_head] = ChunkHeads::find(call, blockIdx.x);
        if (chunk.count == 0)
            return;
        if (warp == 0) {
            if (elected()) {
                load_keys(keys.q, maps.q, chunk, first_head / call.group, loaded);
                load_keys(keys.k, maps.k, chunk, first_head / call.group, loaded);
            }
            loaded.arrive_as_warp();
        }
        static_assert(MOST_SUMMED_HEADS <= CHUNK_BLOCKS, "a warp for each");
        if (const int head = first_head + warp; warp < call.summed_heads)
            heads[warp].find(call, chunk, head, ChunkRecord::find(pass, number, head));
        __syncthreads();
        loaded.wait(0);

        Overlaps qk, kk = {};
        wgmma::begin();
        multiply_keys(*qk, keys.q, keys.k);
        if (DELTA)
            multiply_keys(*kk, keys.k, keys.k);
        wgmma::commit();
        wgmma::wait();
        wgmma::pin<32>(*qk);
        wgmma::pin<32>(*kk);
#pragma unroll 1
        for (int i = 0; i < call.summed_heads; i++)
            weigh<DELTA>(pass, number, first_head + i, heads[i], qk, kk);
    }

  private:
    using Overlaps = float[CHUNK_BLOCKS][8];

    template <bool DELTA>
    DEVICE void weigh(const Pass &pass, int number, int head, const HeadFactors &factors,
                      const Overlaps &qk, const Overlaps &kk)
    {
        const int warp = warp_index();
        const RowFactors &rows = factors.rows;
        ScanRecord &record = ChunkRecord::find(pass, number, head).scan;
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
                system.gate[i] = of_row(factors.gates, 2 * i);
            }
            inverters[warp].invert(system, true, warp, record.solver.block(warp, warp),
                                   ChunkMargins::find(pass, number, head));
        }
    }

    Keys keys;
    HeadFactors heads[MOST_SUMMED_HEADS];
    Inverter inverters[CHUNK_BLOCKS];
    AsyncBarrier loaded;
};

} // namespace recurd::gradients::sm90

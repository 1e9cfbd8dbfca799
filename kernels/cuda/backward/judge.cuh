// Adds up the margins of each head of each sequence, in a fixed order.
#pragma once

#include "kernels/cuda/backward/margins.cuh"

namespace recurd::gradients
{

constexpr int MOST_JUDGING_WARPS = 32;

// A block takes one head. Its warps share out the chunks, and a lane has one number of each.
static __global__ void __launch_bounds__(MOST_JUDGING_WARPS *WARP)
    judge(const __grid_constant__ Pass pass)
{
    static_assert(sizeof(ChunkMargins) <= WARP * sizeof(float));
    __shared__ float shares[MOST_JUDGING_WARPS][WARP];
    const backward_call &call = pass.call;
    const int sequence = blockIdx.x / call.shape.value_heads,
              head = blockIdx.x % call.shape.value_heads;
    const int warps = blockDim.x / WARP, warp = warp_index(), lane = lane_index();
    await_earlier_kernels();
    const int first = first_piece(&call, sequence, call.steps, CHUNK_ROWS),
              chunks = divide_up(whole_sequence(&call, sequence, call.steps).count, CHUNK_ROWS);
    float sum = 0;
    if (lane < ROUNDING * CHUNK_BLOCKS + call.unsummed_parts)
#pragma unroll 4
        for (int chunk = warp; chunk < chunks; chunk += warps)
            sum += reinterpret_cast<float *>(&ChunkMargins::find(pass, first + chunk, head))[lane];
    shares[warp][lane] = sum;
    __syncthreads();
    if (warp > 0)
        return;
    for (int other = 1; other < warps; other++)
        sum += shares[other][lane];
    bool holds = true;
#pragma unroll
    for (int kind = 0; kind < MARGIN_KINDS; kind++)
        holds &= lane_sum(min(lane / CHUNK_BLOCKS, int(ROUNDING)) == kind ? sum : 0) >= 0;
    if (lane == 0)
        call.too_hard[blockIdx.x] = !holds;
}

inline void judge_heads(Queue &queue, const Pass &pass)
{
    const backward_call &call = pass.call;
    const int chunks = count_chunks(call, CHUNK_ROWS) / call.sequences;
    queue.launch(judge, call.sequences * call.shape.value_heads,
                 std::clamp(chunks / 4, 1, MOST_JUDGING_WARPS) * WARP, 0, pass);
}

} // namespace recurd::gradients

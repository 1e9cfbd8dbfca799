// The first half of a decode block's work: its rows' inputs go to shared memory, while each warp's
// first tile is on its way.
#pragma once

#include "kernels/cuda/decode/block_ring.cuh"
#include "kernels/cuda/decode/tile.cuh"
#include "kernels/cuda/decode/vector.cuh"

namespace recurd::decode
{

// A thread's gate, if it is one of the block's last threads. Constructing it starts the loads.
class OwnGate
{
  public:
    DEVICE OwnGate(const Params &params, const Call &call, const Part &part,
                   const Sequence &sequence)
        : head((blockDim.x - 1 - threadIdx.x) / MOST_DEFERRED_ROWS),
          index((blockDim.x - 1 - threadIdx.x) % MOST_DEFERRED_ROWS),
          exists(head < params.heads && index < sequence.tokens * params.per_token),
          row(sequence.first_token, index, params.per_token), gates(call, part.first_head + head)
    {
        if (exists) {
            gates.fetch_parameters();
            raw = gates.fetch(row);
        }
    }

    DEVICE void stage() const
    {
        if (!exists)
            return;
        const Gate gate = gates.convert(raw, row);
        staged_row(index).gates[head] = {Decay::of(gate.g), gate.beta};
        staged_row(index).logs[head] = gate.g;
    }

  private:
    const int head, index;
    const bool exists;
    const Row row;
    RowGates<Form::PER_HEAD> gates;
    RowGates<Form::PER_HEAD>::Raw raw;
};

// Fills in the staged rows and the `notes`, and ends with a barrier. Each warp then has two groups
// of copies under way: its first tile, and its share of the ring's keys.
template <class Element, class T>
DEVICE void stage_inputs(const Params &params, const Call &call, const Part &part,
                         const Sequence &sequence, Notes &notes)
{
    // The small loads go first, since they would otherwise queue behind the state.
    const int warp = warp_index();
    RingStatus status;
    BlockRing ring(params, call.shape, part, status);
    if (params.rings)
        ring.fetch_cursor(sequence);
    Vector<T> vector(params, call.shape, part, sequence, min(warp, params.vectors - 1));
    const OwnGate gate(params, call, part, sequence);
    Tile<Element>::order(params, call.shape, part, sequence, first_tile());
    commit_copies();
    if (params.rings)
        ring.open(sequence, sequence.tokens * params.per_token);
    commit_copies();
    if (threadIdx.x == 0)
        notes = {part, sequence, status};

    // Of the blocks that read the window of q or k, the last to have it moves it on.
    const bool is_shared = params.windows && params.readers > 1 && vector.input() != OP_V;
    bool keeps = warp < params.vectors && !params.speculates && (!is_shared || part.leads(params));
    if (warp < params.vectors)
        vector.stage(sequence.tokens);
    if (is_shared && !sequence.is_fresh) {
        if (sequence.tokens == 0)
            __threadfence(); // nothing has waited for the window
        __syncwarp();
        keeps = lane_index() == 0 && arrives_last(ring.arrivals(vector.input()), params.readers);
    }
#pragma unroll 1
    for (int number = warp + blockDim.x / WARP; number < params.vectors;
         number += blockDim.x / WARP) {
        Vector<T> another(params, call.shape, part, sequence, number);
        another.stage(sequence.tokens);
        if (!params.speculates)
            another.keep_window();
    }

    gate.stage();
    if (params.rings && (params.defers || ring.has_entries())) {
        ring.weigh_entries();
        if (ring.is_folding())
            await_copies(); // every warp needs all the keys
    }
    __syncthreads();
    if (__shfl_sync(ALL_LANES, keeps, 0))
        vector.keep_window();
}

} // namespace recurd::decode

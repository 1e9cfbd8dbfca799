// What the backward kernels are given, and how the host queues them. kernels/backward/call.h has
// the recurrence and the parts of a pass.
#pragma once

#include "kernels/cuda/primitives/queue.cuh"
#include "kernels/cuda/primitives/tiles.cuh"

#include <algorithm>

extern "C" {
#include "kernels/backward/rows.h"
}

namespace recurd::gradients
{

constexpr int CHUNK_ROWS = 64; // between the states that a scan on the tensor cores leaves

constexpr int CHUNK_BLOCKS = CHUNK_ROWS / BLOCK;
constexpr int MOST_SUMMED_HEADS = 4;

struct ChunkMargins;
struct Tile;
struct Spans;

struct Pass {
    backward_call call;

    // The rest is for the tensor cores, and is zero if the fp32 kernels take every head.
    int parts;    // K, in blocks of 16: 4, 8 or 16
    int slices;   // V, likewise
    int segments; // that each sequence is cut into
    Spans *spans;
    char *records;         // [chunks, value_heads] of four Records, or of a ChunkRecord
    Tile *states;          // [chunks, value_heads, 2, slices, parts]
    float *cuts;           // [sequences, value_heads, segments, 2 (slices + parts), 16, parts, 16]
    ChunkMargins *margins; // [chunks, value_heads], with a delta term

    // Whether the fp32 kernels take a head of a sequence.
    DEVICE bool is_exact(int sequence, int head) const
    {
        return !parts || is_redone(&call, sequence, head);
    }
};

// The chunks of that many rows, counting the empty ones.
HOST_DEVICE int count_chunks(const backward_call &call, int rows)
{
    return int(PIECES_BEFORE(call.tokens * call.steps, call.sequences, rows));
}

// A chunk, and the first of the `summed_heads` value heads that are taken with it.
struct ChunkHeads {
    piece chunk; // may be empty
    int number, head;

    HOST_DEVICE static int count(const backward_call &call)
    {
        return count_chunks(call, CHUNK_ROWS) * call.shape.key_heads * call.sums_per_key_head;
    }

    // It reads the lengths, so earlier kernels must have ended.
    DEVICE static ChunkHeads find(const backward_call &call, unsigned index)
    {
        const unsigned sums = call.shape.key_heads * call.sums_per_key_head;
        const int number = index / sums;
        return {find_piece(&call, number, call.steps, CHUNK_ROWS), number,
                int(index % sums) * call.summed_heads};
    }
};

// By a whole warp, in which every four lanes have the shares of one row and part.
DEVICE void store_part(const backward_call &call, factor_gradients share, bool present, int row,
                       int head, int part)
{
    const factor_gradients sum{lane_sum<1, 4>(share.g), lane_sum<1, 4>(share.beta)};
    if (present && part < call.parts && lane_index() % 4 == 0)
        *factor_gradients_at(&call, row, head, part) = sum;
}

// These kernels are loaded by their first launch, so that the daemon's start never waits for them.
//
// Blocks start as those of the kernel before end, so a few would crowd onto the first
// multiprocessors to be free. Asking for over half of its shared memory gives each its own.
template <class... Parameters>
void launch_large(Queue &queue, void (*kernel)(Parameters...), unsigned blocks, int threads,
                  size_t shared_bytes, const Parameters &...parameters)
{
    constexpr size_t MOST_STATIC_BYTES = 16 << 10;
    const size_t most = queue.gpu.most_shared_bytes;
    if (int(blocks) <= queue.gpu.base.info.processors)
        shared_bytes = std::max(shared_bytes, most / 2 + 1024);
    // The same limit for every launch of a kernel, which may come from several threads.
    queue.note(load_kernels({kernel}, std::max(shared_bytes, most - MOST_STATIC_BYTES)));
    if (blocks > 0)
        queue.launch(kernel, blocks, threads, shared_bytes, parameters...);
}

// On mma.sync, in the order in which they run.
void prepare_blocks(Queue &queue, const Pass &pass);
void scan_blocks(Queue &queue, const Pass &pass);
void differentiate_chunks(Queue &queue, const Pass &pass);

// The scans and the chunks of every head that is_exact().
void differentiate_exactly(Queue &queue, const Pass &pass);

// The scans and the chunks on wgmma. The objection is NULL if it takes such a call.
void differentiate_on_hopper(Queue &queue, const Pass &pass);
const char *hopper_objection(const gpu_device &gpu, const advance &forward);
extern const size_t HOPPER_RECORD_BYTES;

} // namespace recurd::gradients

// What the backward kernels are given, and how the host queues them. kernels/backward/call.h has
// the recurrence and the parts of a pass.
#pragma once

#include "kernels/cuda/primitives/queue.cuh"
#include "kernels/cuda/primitives/tiles.cuh"

extern "C" {
#include "kernels/backward/rows.h"
}

namespace recurd::gradients
{

constexpr int CHUNK_ROWS = 64; // between the states that a scan on the tensor cores leaves

constexpr int MARGINS = 3; // of a head: the two of Margins, and that of inverse.cuh

struct Tile;
struct Spans;

struct Pass {
    backward_call call;

    // The rest is for the tensor cores, and is zero if the fp32 kernels take every head.
    int parts;    // K, in blocks of 16: 4, 8 or 16
    int slices;   // V, likewise
    int segments; // that each sequence is cut into
    Spans *spans;
    char *records;      // [chunks, value_heads] of four Records, or of a ChunkRecord
    Tile *states;       // [chunks, value_heads, 2, slices, parts]
    float *cuts;        // [sequences, value_heads, segments, 2 (slices + parts), 16, parts, 16]
    long long *margins; // [sequences, value_heads, MARGINS], with a delta term

    // Whether a head of a sequence is left to the fp32 kernels, as 16-bit operands would fail it.
    DEVICE bool is_exact(int sequence, int head) const
    {
        const int first = MARGINS * (sequence * call.shape.value_heads + head);
        return !parts ||
               (margins && (margins[first] | margins[first + 1] | margins[first + 2]) < 0);
    }
};

// The chunks of that many rows, counting the empty ones.
HOST_DEVICE int count_chunks(const backward_call &call, int rows)
{
    return int(PIECES_BEFORE(call.tokens * call.steps, call.sequences, rows));
}

// By a whole warp, in which every four lanes have the shares of one row and part.
DEVICE void store_part(const backward_call &call, factor_gradients share, bool present, int row,
                       int head, int part)
{
    const factor_gradients sum{lane_sum<1, 4>(share.g), lane_sum<1, 4>(share.beta)};
    if (present && part < call.parts && lane_index() % 4 == 0)
        *factor_gradients_at(&call, row, head, part) = sum;
}

// These kernels are loaded by their first launch, so that the daemon's start never waits for them.
template <class... Parameters>
void launch_large(Queue &queue, void (*kernel)(Parameters...), unsigned blocks, int threads,
                  size_t shared_bytes, const Parameters &...parameters)
{
    queue.note(load_kernels({kernel}, shared_bytes));
    if (blocks > 0)
        queue.launch(kernel, blocks, threads, shared_bytes, parameters...);
}

// On mma.sync, in the order in which they run.
void prepare_blocks(Queue &queue, const Pass &pass);
void scan_blocks(Queue &queue, const Pass &pass);
void differentiate_chunks(Queue &queue, const Pass &pass);

// The scans and the chunks of every head that is_exact().
void differentiate_exactly(Queue &queue, const Pass &pass);

// Those of all heads. The objection is NULL if it takes such a call.
void differentiate_on_hopper(Queue &queue, const Pass &pass);
const char *hopper_objection(const gpu_device &gpu, const advance &forward);
extern const size_t HOPPER_RECORD_BYTES;

} // namespace recurd::gradients

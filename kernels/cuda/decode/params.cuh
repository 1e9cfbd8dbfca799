// What the decode kernel is given, what one of its blocks takes on, and that block's shared memory.
//
// A block lives for microseconds, and each branch or first read of a parameter before its loads
// start shows in its time. So the host works out a compact Params, and the kernel gets no Launch.
#pragma once

#include "kernels/cuda/recurrent/ring.cuh"

namespace recurd::decode
{

using namespace recurrent;

constexpr int K = MOST_RING_CHANNELS; // narrower keys are padded with zeros
constexpr int TILE_COLUMNS = 8;

// The first warps stage q, k and v, and the last one the gates. Together they then take a page of
// the ring's columns at a time.
constexpr int GATE_WARP = OP_V + 1, WARPS = GATE_WARP + 1, THREADS = WARPS * WARP;
static_assert(WARPS * TILE_COLUMNS == NARROW);

// The numbers that make a row's gate.
enum Scalar {
    GATE,
    BETA,
    BIAS,
    RATE,
    SCALARS
};

// An input. Its strides are in elements.
struct Source {
    const void *data; // or null
    int64_t token_stride;
    int step_stride; // from one of a token's rows to the next
    recurd_dtype dtype;

    DEVICE int64_t offset(Row row) const
    {
        return row.token * token_stride + row.step * step_stride;
    }
};

struct GateParams {
    Source sources[SCALARS];
    float dt_min, dt_max;
    float beta_limit; // of its sigmoid; 0 without one
    bool softplus;
    bool step_gate;    // as in Call
    bool has_log_rate; // A_log
};

struct Params {
    const int32_t *slots, *cu_seqlens, *accepted; // each may be null
    const uint8_t *has_initial;                   // likewise
    const void *initial;
    void *final;
    int64_t slot_bytes;
    void *output;
    int columns;      // of a block: NARROW, or twice or four times that
    int first_halved; // the sequences from this one on have blocks of half as many
    int first_layer;  // of the grid
    int sequences;
    int ahead;        // so many sequences' states are sent to L2 before they are needed
    int tiles_offset; // in shared memory
    int slots_stride;
    int slot_count;
    int null_slot;
    int longest;
    int per_token;     // rows
    int group_inverse; // as in Launch
    float scale;
    bool delta;
    bool normalises;
    bool speculates;
    bool finishes; // with Mamba2's D or z
    op_shape shape;
    Source vectors[OP_V + 1];
    GateParams gates;

    void *rings; // or null
    int64_t ring_slot_bytes;
    void *windows; // null unless the kernel convolves, in place
    int64_t window_slot_bytes;
    const void *weights, *biases;
    int first_channels[OP_V + 1];
    int window_row_stride;
    int group;
    bool staggers; // the sequences' folds; in a small batch, every step would then wait for one

    advance_tensor skip, z;
};

// The band of a value head's columns that a block takes. The grid has bands, value heads, and a
// layer for each sequence, or two for one whose blocks are halved.
struct Part {
    int sequence;
    int head;
    int key_head;
    int first_column;
    int columns;     // none in the spare half of a narrow band
    int first_value; // among a token's value_heads x V
    int readers;     // the blocks of the key head

    DEVICE explicit Part(const Params &params)
        : sequence(params.first_layer + blockIdx.z), head(blockIdx.y),
          key_head(head * params.group_inverse >> 20), first_column(blockIdx.x * params.columns),
          columns(params.columns)
    {
        if (const int past = sequence - params.first_halved; past >= 0) {
            sequence = params.first_halved + past / 2;
            columns /= 2;
            first_column += past % 2 * columns;
        }
        readers = params.group * (((params.shape.value_dim - 1) >> (__ffs(columns) - 1)) + 1);
        columns = min(columns, params.shape.value_dim - first_column);
        first_value = head * params.shape.value_dim + first_column;
    }

    // One block of a key head writes what they all share.
    DEVICE bool leads(const Params &params) const
    {
        return first_column == 0 && head == key_head * params.group;
    }
};

// A sequence's place in the pools.
struct Slot {
    int number;

    DEVICE static Slot of(const Params &params, int sequence)
    {
        return {params.slots ? in_global(params.slots)[sequence * params.slots_stride] : sequence};
    }

    // While a kernel that may write it still runs. This goes past L1, which would keep an old
    // number. Only a few blocks may do so, since they all queue for the same line of L2.
    DEVICE static Slot guess(const Params &params, int sequence)
    {
        return {params.slots ? __ldcg(params.slots + sequence * params.slots_stride) : sequence};
    }

    DEVICE bool exists(const Params &params) const
    {
        return unsigned(number) < unsigned(params.slot_count) && number != params.null_slot;
    }

    template <class T>
    DEVICE T *in(T *pool, int64_t slot_bytes) const
    {
        return in_slot(pool, uint64_t(slot_bytes) * unsigned(number));
    }
};

// A block's sequence.
struct Sequence {
    int first_token;
    int tokens;
    int per_token; // rows
    int rows;
    int accepted;  // 0 without such counts
    bool is_fresh; // it starts from zero
    bool is_draft;

    // Every sequence goes on by one row. These constants take the kernel's loops and branches away.
    DEVICE static Sequence of_one_row(int index)
    {
        return {index, 1, 1, 1, 0, false, false};
    }

    // All of its loads start at once.
    DEVICE static Sequence look_up(const Params &params, int index)
    {
        const auto load = [&](const auto *array, int at, int otherwise) {
            return array ? int(in_global(array)[at]) : otherwise;
        };
        const int first_token = load(params.cu_seqlens, index, index * params.longest);
        const int end = load(params.cu_seqlens, index + 1, (index + 1) * params.longest);
        const int accepted = load(params.accepted, index, 0);
        const bool has_initial = load(params.has_initial, index, 1);
        const int tokens = min(end - first_token, params.longest);
        return {first_token,
                tokens,
                params.per_token,
                tokens * params.per_token,
                params.accepted ? max(1, min(accepted, int(ADVANCE_MAX_DRAFT))) : 0,
                !has_initial || !params.initial,
                params.speculates};
    }

    DEVICE Row row(int index) const
    {
        return Row(first_token, rows == 1 ? 0 : index, per_token);
    }
};

struct alignas(16) StagedGate {
    Decay decay;
    float beta;
    float log; // g
    int token; // of the sequence, whose output the row gives; -1 unless it is a token's last
};

// A row's inputs, in fp32.
struct alignas(16) StagedRow {
    float vectors[OP_V + 1][K];
    float2 products[K];            // of the state in memory with k and q, for each column
    float2 overlaps[RING_ENTRIES]; // of the ring's keys with k and q
    StagedGate gate;
};

// Shared memory has the staged rows, the entries of a ring, and the tiles on their way.
DEVICE StagedRow &staged_row(int index)
{
    extern __shared__ StagedRow rows[];
    return rows[index];
}

// Each thread copies what it reads later, 16 bytes at a time, so its copies need no barrier. Loads
// into registers would not do, since waiting for one of those waits for all.
constexpr int PIECE_BYTES = sizeof(uint4);

DEVICE uint32_t own_piece(const Params &params, int number)
{
    return shared_address(&staged_row(0)) + params.tiles_offset +
           (number * THREADS + threadIdx.x) * PIECE_BYTES;
}

} // namespace recurd::decode

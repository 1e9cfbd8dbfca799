// What the decode kernel is given, what one of its blocks takes on, and that block's shared memory.
//
// A block lives for microseconds, and each branch or first read of a parameter before its loads
// start shows in its time. So the host works out a compact Params, and only rare paths read the
// Launch.
#pragma once

#include "kernels/cuda/recurrent/ring.cuh"

namespace recurd::decode
{

using namespace recurrent;

constexpr int K = MOST_RING_CHANNELS; // narrower keys are padded with zeros
constexpr int TILE_COLUMNS = 16;
constexpr int MOST_COLUMNS = 256; // of all of a block's heads together
constexpr int MOST_HEADS = MOST_COLUMNS / NARROW;
constexpr int FEWEST_WARPS = 4, MOST_WARPS = MOST_COLUMNS / TILE_COLUMNS;

// A *vector* is q, one step's k, or up to 128 of a block's columns of one step's v.
constexpr int MOST_VECTORS = 1 + OP_MAX_HOUSEHOLDERS * (1 + MOST_COLUMNS / K);

struct VectorSource {
    const void *data; // its part of token 0, for the first head
    int64_t token_stride;
    int channel; // of that element, in the convolution
    int place;   // in bytes from the token's first staged row
    int first;   // of a block's columns, if it is a part of v
    int input;   // an op_input
};

// A block takes a band of one value head or, if V is a power of two, several heads of one key head.
// Either way its columns are neighbours in the state, in v and in the output, as its pages are in a
// ring.
struct Params {
    int heads;
    int column_bits; // a block takes up to 2 to this many columns of each head, and at least NARROW
    int readers;     // the blocks of a key head
    int group;
    int group_inverse; // as in Launch
    int early_blocks;  // so many can start while the kernel before still runs
    int first_sequence;
    int longest;
    int per_token; // rows
    int vectors;
    int buffers_offset; // in shared memory
    int ring_offset;    // likewise
    int slots_stride;
    int slot_count;
    int null_slot;
    int window_row_stride;

    const int32_t *slots, *cu_seqlens, *accepted; // each may be null
    const uint8_t *has_initial;                   // likewise
    const void *initial;
    void *final;
    int64_t slot_bytes;
    void *rings; // or null
    int64_t ring_slot_bytes;
    void *windows; // null unless the kernel convolves, in place
    int64_t window_slot_bytes;
    const void *weights, *biases;
    void *output;

    float scale;
    bool delta;
    bool normalises;
    bool defers;   // if not, a ring is only emptied
    bool staggers; // the sequences' folds; in a small batch, every step would then wait for one
    bool speculates;
    bool finishes; // with Mamba2's D or z
    bool reports;  // on progress or on states that are not finite, or keeps spare bytes

    VectorSource sources[MOST_VECTORS];
};

// What one block takes. Its columns are numbered from 0, through all of its heads.
struct Part {
    int first_head;
    int key_head;
    int first_column; // in each head
    int columns;
    int first_value; // among a token's value_heads x V

    Part() = default;

    DEVICE Part(const Params &params, const op_shape &shape)
        : first_head(blockIdx.y * params.heads), key_head(first_head * params.group_inverse >> 20),
          first_column(blockIdx.x << params.column_bits),
          columns(min(1 << params.column_bits, shape.value_dim - first_column) * params.heads),
          first_value(first_head * shape.value_dim + first_column)
    {
    }

    // One block of a key head writes what they all share.
    DEVICE bool leads(const Params &params) const
    {
        return first_column == 0 && first_head == key_head * params.group;
    }
};

// A block's sequence. All of its loads start at once.
struct Sequence {
    int index;
    int slot;
    int first_token;
    int tokens;
    int accepted;  // 0 without such counts
    bool is_fresh; // it starts from zero

    Sequence() = default;

    DEVICE explicit Sequence(const Params &params)
        : index(opaque(params.first_sequence + blockIdx.z))
    {
        const auto load = [&](const auto *array, int at, int otherwise) {
            return array ? int(in_global(array)[at]) : otherwise;
        };
        slot = load(params.slots, index * params.slots_stride, index);
        first_token = load(params.cu_seqlens, index, index * params.longest);
        const int end = load(params.cu_seqlens, index + 1, (index + 1) * params.longest);
        accepted = load(params.accepted, index, 0);
        is_fresh = !load(params.has_initial, index, 1) || !params.initial;
        tokens = min(end - first_token, params.longest);
        accepted = params.accepted ? max(1, min(accepted, int(ADVANCE_MAX_DRAFT))) : 0;
    }

    DEVICE static bool is_slot(const Params &params, int slot)
    {
        return unsigned(slot) < unsigned(params.slot_count) && slot != params.null_slot;
    }

    DEVICE bool is_padding(const Params &params) const
    {
        return !is_slot(params, slot) || (params.speculates && tokens == 0);
    }

    template <class T>
    DEVICE T *in(T *pool, int64_t slot_bytes) const
    {
        return in_global(in_slot(pool, uint64_t(slot_bytes) * unsigned(slot)));
    }
};

// A row's inputs, in fp32.
struct alignas(16) StagedRow {
    float k[K];
    float q[K]; // only in a token's last row
    float v[MOST_COLUMNS];
    float o[MOST_COLUMNS];         // before `scale`
    float2 overlaps[RING_ENTRIES]; // of the ring's earlier keys with k and q; zero for the rest
    struct {
        Decay decay;
        float beta;
    } gates[MOST_HEADS];
    float logs[MOST_HEADS]; // g
    float key_norm;
    float own_overlap; // k.q
};

struct alignas(16) RingCopy {
    float keys[RING_ENTRIES][K];

    // For each head, the decay since each entry, and since the state was stored.
    float weights[MOST_HEADS][RING_ENTRIES];
    Decay decays[MOST_HEADS];
};

// What a block has found in its sequence's ring.
struct RingStatus {
    Page *all;      // of the sequence
    Page *pages;    // of the block
    Cursor settled; // after the fold, if there is one, and before the step's rows
    int count;      // of the entries that the block found, with any accepted draft
    bool folds;
};

// What the block still needs after staging. A tile leaves no registers for it.
struct Notes {
    Part part;
    Sequence sequence;
    RingStatus ring;
};

// Shared memory has the staged rows, a RingCopy if there is a ring, and a tile's room for each
// warp.
DEVICE unsigned char *shared_memory()
{
    extern __shared__ __align__(128) unsigned char memory[];
    return memory;
}

DEVICE StagedRow &staged_row(int index)
{
    return reinterpret_cast<StagedRow *>(shared_memory())[index];
}

// One tile of the state in a slot of `pool`, from the block's column `first` on.
template <class Element>
struct Stretch {
    Element *data;
    int count;

    DEVICE Stretch(const Params &params, const op_shape &shape, const Part &part, const void *pool,
                   int slot, int first)
        : data(in_global(in_slot(static_cast<Element *>(const_cast<void *>(pool)),
                                 uint64_t(params.slot_bytes) * unsigned(slot))) +
               (part.first_value + first) * shape.key_dim),
          count(min(part.columns - first, TILE_COLUMNS) * shape.key_dim)
    {
    }
};

// From one of a warp's tiles to its next, in columns.
DEVICE int tile_step()
{
    return blockDim.x / WARP * TILE_COLUMNS;
}

DEVICE int first_tile()
{
    return threadIdx.x / WARP * TILE_COLUMNS;
}

} // namespace recurd::decode

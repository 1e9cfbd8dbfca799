// The blockwise kernel: every operator on mma.sync, in blocks of 16 rows.
//
// With the rows of a block stacked in Q, K, V and the delta keys in A; E the decay from the block's
// start to each row, and D from each row to its end; and <X, Y> the lower triangle of X Y', each
// term weighted by the decay between its two rows:
//
//   no delta    U = V                                  O = (E Q) S + <Q, K> U
//   delta       U = (I + <K, K>)^-1 (V - (E K) S)      S = e S + (D K)' U
//
//   rank two    U = (I - <A, B>)^-1 ((E A) S + <A, K> V)
//               O = (E Q) S + <Q, K> V + <Q, B> U      S = e S + (D K)' V + (D B)' U
//
// The triangles of delta keys are strict, and e is the decay across the whole block. Beta and the
// L2 norms are factors per row, applied in fp32. So is a gate per head, which leaves Q and K as
// they came; a gate per channel is multiplied into them.
//
// All that does not involve S is *prepared* ahead. Each preparing warp has a stage of shared memory
// to itself, and loads and prepares every n-th block there, while the *advancing* warps, which hold
// 16 columns of the state each, take the stages in turn. They leave O in V's place, from where the
// preparing warp stores it.
#pragma once

#include "kernels/cuda/context_parallel/jobs.cuh"
#include "kernels/cuda/primitives/tiles.cuh"

namespace recurd::blockwise
{

constexpr int MAX_STAGES = 7; // each has two of the 16 barriers

// 16 rows of 16-bit elements, or room for wider ones. The padding spreads the rows over the banks.
template <int COLUMNS, int ELEMENT_BYTES = 2>
struct Tile {
    static constexpr int DATA_BYTES = COLUMNS * ELEMENT_BYTES, ROW_BYTES = DATA_BYTES + 16;
    uint4 units[COLUMNS > 0 ? BLOCK *ROW_BYTES / 16 : 1];

    // The 16 columns from number 16 index on.
    DEVICE BlockAddress block(int index = 0) const
    {
        const uint32_t lane = lane_index();
        return {shared_address(this) + lane % 16 * ROW_BYTES + lane / 16 * 16 + index * 32};
    }

    // The same block, in the order of registers that a right operand needs.
    DEVICE Fragment right_operand(int index = 0) const
    {
        const uint32_t lane = lane_index(), row = lane % 8 + lane / 16 * 8;
        const Fragment f =
            BlockAddress{shared_address(this) + row * ROW_BYTES + lane / 8 % 2 * 16 + index * 32}
                .load();
        return {f.pairs[0], f.pairs[2], f.pairs[1], f.pairs[3]};
    }

    template <class Element>
    DEVICE Element *row(int index)
    {
        return reinterpret_cast<Element *>(units + index * (ROW_BYTES / 16));
    }
};

using Floats = float[8]; // a lane's part of 16 x 16

// In fp32. The padding spreads the rows over the banks.
using Triangle = float[BLOCK][BLOCK + 4];

// Entry 4 i + c of `decays` has the channels that lane c holds of block i.
DEVICE float channel_decay(const float4 *decays, int channel)
{
    return (&decays[channel / BLOCK * 4 + channel % 8 / 2].x)[channel % 2 + (channel & 8) / 4];
}

struct FragmentPair {
    Fragment first, second;
};

// Calls use(i, load(i)) for each i below COUNT, with the loads two calls ahead.
template <int COUNT, class Load, class Use>
DEVICE void pipelined(Load load, Use use)
{
    constexpr int AHEAD = 2;
    decltype(load(0)) loaded[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT + AHEAD; i++) {
        if (i < COUNT)
            loaded[i] = load(i);
        if (i >= AHEAD)
            use(i - AHEAD, loaded[i - AHEAD]);
    }
}

// A number for each row of a block.
struct alignas(16) PerRow {
    float of[BLOCK];

    // For a fragment's element `index`, if the block's rows are the fragment's rows ...
    DEVICE float down(int index) const
    {
        return of[fragment_row(index)];
    }

    // ... or its columns.
    DEVICE float across(int index) const
    {
        const float2 pair = reinterpret_cast<const float2 &>(of[fragment_column(index & 4)]);
        return index % 2 ? pair.y : pair.x;
    }
};

template <int K, Form FORM>
struct Stage {
    static constexpr bool RANK_TWO = FORM == Form::RANK_TWO;

    // As loaded, and then as prepared.
    struct Tiles {
        Tile<K> q;
        Tile<K> k;
        Tile<gates_channels(FORM) ? K : 0, 4> g;
        Tile<RANK_TWO ? K : 0> a, b;
        Tile<WIDEST> v;
        Tile<FORM == Form::PER_HEAD ? WIDEST : 0> z;
    } tiles;

    Tile<BLOCK> inverse; // less the identity, whose part of U then escapes rounding
    Tile<BLOCK> query_key;
    Tile<RANK_TWO ? BLOCK : 0> query_b, delta_k;

    // Factors on (E A) S, on (E Q) S, and on U in the update.
    PerRow erase, query, write;

    // e; per channel, in the order of channel_decay().
    float4 decay[gates_channels(FORM) ? K / 4 : 1];

    // For the preparing warp, and for a careful block with a gate per head.
    PerRow gate_sum, key_norm, query_norm, key_scale, query_scale, weight;
    alignas(16) Triangle triangle;

    bool careful; // 16-bit operands would lose too much, so take the block carefully

    DEVICE auto &delta_keys()
    {
        if constexpr (RANK_TWO)
            return tiles.a;
        else
            return tiles.k;
    }

    // D K. A gate per channel needs E K beside it.
    DEVICE auto &written_keys()
    {
        if constexpr (FORM == Form::PER_CHANNEL)
            return tiles.g;
        else
            return tiles.k;
    }

    DEVICE float decay_of(int channel) const
    {
        return gates_channels(FORM) ? channel_decay(decay, channel) : decay[0].x;
    }
};

// Where a job's rows of one tensor are, and the tile that holds a block of them.
struct alignas(16) Source {
    const char *first;          // in token 0
    uint32_t short_token_bytes; // the low half of token_bytes
    uint32_t step_bytes;
    int whole_bytes;  // `bytes`, if those fill the tile's rows in aligned pieces; otherwise 0
    int bytes;        // in a row; 0 fills the tile with zeros
    int padded_bytes; // 0 leaves the tile alone
    int tile_offset;  // in a stage
    int tile_row_bytes;
    int grain; // the largest copy that all of this is aligned to
    int64_t token_bytes;
};

enum {
    KEYS,
    QUERIES,
    VALUES,
    GATES,
    DELTA_KEYS,
    WRITERS,
    OUTPUT_GATES,
    SOURCE_COUNT
};

// What a thread block keeps ahead of its stages.
template <int K>
struct alignas(16) Header {
    CurrentJob current;
    bool has_job;
    Source sources[SOURCE_COUNT];
    Source outputs;
    alignas(16) float parameters[K > WIDEST ? K : WIDEST]; // a ChannelParameter, or Mamba2's D
};

// The warps of a thread block: first those that advance, then one for each stage.
struct Roles {
    int advancing;
    int stages;

    DEVICE explicit Roles(const Launch &launch)
        : advancing(launch.slice_columns / BLOCK), stages(blockDim.x / WARP - advancing)
    {
    }

    DEVICE NamedBarrier prepared(int stage) const
    {
        return {1 + stage, (advancing + 1) * WARP};
    }

    DEVICE NamedBarrier released(int stage) const
    {
        return {1 + MAX_STAGES + stage, (advancing + 1) * WARP};
    }

    DEVICE NamedBarrier among_advancing() const
    {
        return {1 + 2 * MAX_STAGES, advancing * WARP};
    }
};

} // namespace recurd::blockwise

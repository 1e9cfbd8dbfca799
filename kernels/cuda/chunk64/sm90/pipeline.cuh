// The chunked kernel for Hopper: one block per multiprocessor, in which the steps of chunk.cuh form
// a pipeline. Chunks pass from role to role in three stages of shared memory:
//
//   role      warps   waits for   does                                      signals
//   load      1       released    walks the jobs; TMA; sums the gates       loaded
//   weigh     4       loaded      K K' and Q K'; the factors; then P        weighed; ready
//   invert    3       weighed     T, and the verdict                        ready
//   advance   2 x 4   ready       U, O and S, for 64 value columns each     released
//
// Only the last role depends on the chunk before, and its two groups fill each other's gaps on the
// tensor cores. The others run ahead, into the next job too.
//
// In a split advance a block first takes jobs that find start states. Its advancing groups then
// summarise those chunks (summary.cuh), and chain the summaries (chains.cuh) while the other roles
// prepare the first chunks of the block's share.
//
// That is for an operator with a delta term, where a block takes 128 value columns. additive.cuh
// has the roles for one without. TMA pads K to 128, and V to whole panels, with zeros.
#pragma once

#include "kernels/cuda/chunk64/inverse.cuh"
#include "kernels/cuda/chunk64/sm90/copies.cuh"
#include "kernels/cuda/chunk64/sm90/wgmma.cuh"
#include "kernels/cuda/primitives/launch.cuh"

namespace recurd::hopper
{

constexpr int DIM = 128;
constexpr int PANELS = DIM / Panel::SIDE;
constexpr int KEY_BLOCKS = DIM / BLOCK;
constexpr int STAGES = 3;

template <bool HAS_DELTA>
constexpr int ADVANCING_GROUPS = HAS_DELTA ? PANELS : 1;

template <bool HAS_DELTA>
constexpr int THREADS = (ADVANCING_GROUPS<HAS_DELTA> + 2) * wgmma::GROUP;

enum BarrierNumber {
    WEIGH_BARRIER = 1,
    INVERT_BARRIER,
    ADVANCE_BARRIERS = INVERT_BARRIER + 2,     // one for each group
    LINK_BARRIERS = ADVANCE_BARRIERS + PANELS, // likewise
    BOTH_GROUPS_BARRIER = LINK_BARRIERS + PANELS,
};

struct Maps {
    CUtensorMap q, k, v, z, o;
};

struct Tiles {
    KeyPanels keys[PANELS];
    Panel v[PANELS];
    Panel t;
    Panel p;

    // Only without a delta term.
    DEVICE Panel &z()
    {
        return v[1];
    }
};

// Of the chunk that a stage is to hold next.
struct Announcement {
    static constexpr int NO_MORE = -1;

    TokenSpan span;
    int head; // or NO_MORE
};

// What a stage holds.
enum class Holds : int {
    SUMMARY, // a chunk for summary.cuh
    CHUNK,
    NO_MORE,
};

struct Notes {
    ChunkFactors factors;
    Job job;
    Holds holds;
    AsyncBarrier loaded, weighed, ready, released;

    // Only without a delta term.
    AsyncBarrier announced, scaled;
    Announcement announcement;
};

struct Shared {
    Tiles tiles[STAGES];
    Panel o[PANELS];
    InverseScratch scratch[STAGES];
    Notes notes[STAGES];
    int strip; // that the advancing groups have claimed
};

// 16 channels of K or of Q, given its first panel.
DEVICE wgmma::Operand key_block(const Panel &first, int block)
{
    return wgmma::Operand(first)
        .moved(block / Panel::BLOCKS * sizeof(KeyPanels))
        .block_column(block % Panel::BLOCKS);
}

// Starts sums = X K', where `x` is the first panel of K or of Q.
template <class T>
DEVICE void multiply_keys(float *sums, const Panel &x, const Tiles &tiles)
{
#pragma unroll
    for (int c = 0; c < KEY_BLOCKS; c++)
        wgmma::multiply_transposed<T>(sums, key_block(x, c), key_block(tiles.keys[0].k, c), c > 0);
    wgmma::commit();
}

// Starts sums += x Y, where Y has a row for each token and 128 columns.
template <class T>
DEVICE void add_product(float *sums, Fragment (&x)[CHUNK_BLOCKS], wgmma::Operand y)
{
    wgmma::pin<64>(sums);
    wgmma::pin(x);
    wgmma::begin();
#pragma unroll
    for (int j = 0; j < CHUNK_BLOCKS; j++)
        wgmma::multiply_add<T>(sums, x[j], y.block_row(j));
    wgmma::commit();
}

template <bool HAS_DELTA>
constexpr int BLOCK_COLUMNS = ADVANCING_GROUPS<HAS_DELTA> *SLICE;

// Within a head, the first value column of this block.
template <bool HAS_DELTA>
DEVICE int slice_column()
{
    return blockIdx.y * BLOCK_COLUMNS<HAS_DELTA>;
}

struct Heads {
    int key, value;

    DEVICE Heads(const Launch &launch, const Job &job)
        : key(uniform(launch.key_head(job.head))), value(uniform(job.head))
    {
    }
};

// Sends a job's state to L2. Each slice's block asks for all of it.
DEVICE void prefetch_state(const Launch &launch, const Job &job)
{
    const op_shape &shape = launch.call.shape;
    if (job.from && lane_index() == 0)
        prefetch_bytes(job.from,
                       shape.key_dim * shape.value_dim * element_bytes(launch.source(job).dtype));
}

// One thread calls this.
template <bool HAS_DELTA>
DEVICE void load_chunk(const Launch &launch, const Maps &maps, Tiles &tiles, AsyncBarrier &loaded,
                       Heads heads, TokenSpan span, bool has_outputs)
{
    constexpr int VALUE_PANELS = ADVANCING_GROUPS<HAS_DELTA>;
    const bool has_z = !HAS_DELTA && has_outputs && launch.call.inputs[OP_Z].data;
    loaded.expect_bytes(((1 + has_outputs) * PANELS + VALUE_PANELS + has_z) * sizeof(Panel));
#pragma unroll
    for (int i = 0; i < PANELS; i++) {
        const int offset = i * Panel::SIDE;
        load_panel(tiles.keys[i].k, maps.k, heads.key, offset, span, loaded);
        if (has_outputs)
            load_panel(tiles.keys[i].q, maps.q, heads.key, offset, span, loaded);
    }
#pragma unroll
    for (int i = 0; i < VALUE_PANELS; i++)
        load_panel(tiles.v[i], maps.v, heads.value, slice_column<HAS_DELTA>() + i * Panel::SIDE,
                   span, loaded);
    if (has_z)
        load_panel(tiles.z(), maps.z, heads.value, slice_column<HAS_DELTA>(), span, loaded);
}

// A role's place in the ring of stages.
struct Cursor {
    int stage = 0;
    uint32_t parity = 0;

    // The same place, which the compiler then knows to be the same in every lane.
    DEVICE Cursor in_every_lane() const
    {
        return {uniform(stage), uint32_t(uniform(parity))};
    }

    DEVICE void next()
    {
        parity ^= stage == STAGES - 1;
        stage = stage == STAGES - 1 ? 0 : stage + 1;
    }
};

DEVICE Holds await_chunk(Shared &shared, Cursor cursor)
{
    Notes &notes = shared.notes[cursor.stage];
    notes.loaded.wait(cursor.parity);
    return Holds(uniform(int(notes.holds)));
}

} // namespace recurd::hopper

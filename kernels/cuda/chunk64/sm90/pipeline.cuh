// The chunked kernel for Hopper: one block per multiprocessor, in which the steps of chunk.cuh form
// a pipeline. Chunks pass from role to role in three stages of shared memory:
//
//   role      warps   waits for   does                                          signals
//   plan      1       taken       finds the block's jobs                        posted
//   load      1       released    TMA both ways; the gates' factors             loaded; ready
//   weigh     4       loaded      K K' and Q K'; N and P; T, and the verdict    ready
//   diagonal  2       weigh       T's diagonal blocks                           ready
//   advance   2 x 4   ready       U, O and S, for 64 value columns each         released
//
// Only the last role depends on the chunk before, and its two groups fill each other's gaps on the
// tensor cores. The others run ahead, into the next job too. O takes the place of V.
//
// In a split advance a block first takes jobs that find start states. Its advancing groups then
// summarise those chunks (summary.cuh), and chain the summaries (chains.cuh) while the other roles
// prepare the first chunks of the block's share.
//
// That is for an operator with a delta term, where a block takes 128 value columns. additive.cuh
// has the roles for one without. TMA pads K to 128, and V to whole panels, with zeros.
#pragma once

#include "kernels/cuda/chunk64/diagonal.cuh"
#include "kernels/cuda/chunk64/sm90/copies.cuh"
#include "kernels/cuda/chunk64/sm90/wgmma.cuh"
#include "kernels/cuda/primitives/launch.cuh"

namespace recurd::hopper
{

constexpr int DIM = 128;
constexpr int PANELS = DIM / Panel::SIDE;
constexpr int KEY_BLOCKS = DIM / BLOCK;
constexpr int STAGES = 3;
constexpr int ADVANCING_WARPS = 4 * PANELS; // with a delta term

template <bool HAS_DELTA>
constexpr int ADVANCING_GROUPS = HAS_DELTA ? PANELS : 1;

template <bool HAS_DELTA>
constexpr int THREADS = (ADVANCING_GROUPS<HAS_DELTA> + 2) * wgmma::GROUP;

enum BarrierNumber {
    WEIGH_BARRIER = 1,
    WEIGHED_BARRIER, // these four are between the weighing group and the diagonal warps
    INVERTED_BARRIER,
    VERDICT_BARRIER,
    CAREFUL_BARRIER,
    ADVANCE_BARRIERS,                          // one for each group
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
    Panel work;

    // For add_product().
    DEVICE wgmma::Operand key_rows() const
    {
        return wgmma::Operand(keys[0].k, sizeof(KeyPanels));
    }

    DEVICE wgmma::Operand value_rows() const
    {
        return wgmma::Operand(v[0], sizeof(Panel));
    }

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

// What a stage holds. Roles compare these by order, or else ptxas builds a slow jump table.
enum class Holds : int {
    NO_MORE,
    CHAINS,  // nothing: chains.cuh has the use of its panels
    START,   // nothing: the state that its job starts from passes through
    SUMMARY, // a chunk for summary.cuh
    CHUNK,
};

struct Notes {
    ChunkFactors factors;
    Job job;
    int stage; // its number
    Holds holds;
    TokenSpan outputs;     // of a CHUNK
    uint32_t state_parity; // of state_landed, for a START
    AsyncBarrier loaded, ready, released;

    // Only without a delta term.
    AsyncBarrier announced, scaled;
    Announcement announcement;
};

// A job on its way from the planning warp to the loading one.
struct Order {
    Job job;
    Holds first; // what its first stage holds; after START come chunks
    AsyncBarrier posted, taken;
};

struct Shared {
    Tiles tiles[STAGES];
    Notes notes[STAGES];
    Order order;
    AsyncBarrier state_landed;
    int strip; // that the advancing groups have claimed
};

// 16 channels of K or of Q, given its first panel.
DEVICE wgmma::Operand key_block(const Panel &first, int block)
{
    return wgmma::Operand(first)
        .moved(block / Panel::BLOCKS * sizeof(KeyPanels))
        .block_column(block % Panel::BLOCKS);
}

// Starts sums = X Y', where `x` and `y` are the first panels of K or of Q.
template <class T>
DEVICE void multiply_keys(float *sums, const Panel &x, const Panel &y)
{
#pragma unroll
    for (int c = 0; c < KEY_BLOCKS; c++)
        wgmma::multiply_transposed<T>(sums, key_block(x, c), key_block(y, c), c > 0);
    wgmma::commit();
}

// Starts sums = x m', or sums += x m'.
template <class T>
DEVICE void multiply_by(float *sums, Fragment (&x)[CHUNK_BLOCKS], const Panel &m, bool adds)
{
    wgmma::pin(x);
    wgmma::begin();
#pragma unroll
    for (int j = 0; j < CHUNK_BLOCKS; j++)
        wgmma::multiply_transposed<T>(sums, x[j], wgmma::Operand(m).block_column(j), adds || j > 0);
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
DEVICE void load_keys(const Maps &maps, Tiles &tiles, AsyncBarrier &loaded, int key_head,
                      TokenSpan span, bool with_queries)
{
    loaded.expect_bytes((1 + with_queries) * PANELS * sizeof(Panel));
#pragma unroll
    for (int i = 0; i < PANELS; i++) {
        load_panel(tiles.keys[i].k, maps.k, key_head, i * Panel::SIDE, span, loaded);
        if (with_queries)
            load_panel(tiles.keys[i].q, maps.q, key_head, i * Panel::SIDE, span, loaded);
    }
}

// A role's place in the ring of stages.
class Cursor
{
  public:
    // The role that fills the stages finds the first round of them free.
    DEVICE explicit Cursor(Shared &shared, bool fills = false) : shared(shared), parity(fills)
    {
    }

    // The same place, which the compiler then knows to be the same in every lane.
    DEVICE void make_uniform()
    {
        stage = uniform(stage);
        parity = uniform(parity);
    }

    // The same place again, for a rare path. Otherwise ptxas keeps, and spills, every address that
    // it has in common with the usual one.
    DEVICE Cursor afresh() const
    {
        Cursor same = *this;
        same.stage = uniform(notes().stage);
        return same;
    }

    DEVICE Tiles &tiles() const
    {
        return shared.tiles[stage];
    }

    DEVICE Notes &notes() const
    {
        return shared.notes[stage];
    }

    DEVICE void await(AsyncBarrier Notes::*barrier) const
    {
        (notes().*barrier).wait(parity);
    }

    // Returns at once, but ptxas moves no instruction across it. Otherwise ptxas puts what is meant
    // to run beside some products between them, or after their wait.
    DEVICE void keep_order() const
    {
        await(&Notes::loaded);
    }

    DEVICE Holds await_stage() const
    {
        await(&Notes::loaded);
        return Holds(uniform(int(notes().holds)));
    }

    // Arrives at the barrier for this warp, and goes on to the next stage.
    DEVICE void leave(AsyncBarrier Notes::*barrier)
    {
        (notes().*barrier).arrive_as_warp();
        parity ^= stage == STAGES - 1;
        stage = stage == STAGES - 1 ? 0 : stage + 1;
    }

    Shared &shared;

  private:
    int stage = 0;
    uint32_t parity;
};

// A warp of an advancing group, in any of that group's roles.
struct AdvancingWarp : Cursor {
    const Launch &launch;
    const int group;
    const int warp;

    DEVICE NamedBarrier barrier() const
    {
        return {ADVANCE_BARRIERS + group, wgmma::GROUP};
    }

    DEVICE void release()
    {
        leave(&Notes::released);
    }

    // To the next chunk of a job.
    DEVICE void move_on()
    {
        release();
        await(&Notes::loaded);
    }
};

} // namespace recurd::hopper

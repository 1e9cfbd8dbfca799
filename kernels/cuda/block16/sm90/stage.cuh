// The Hopper kernel for gates per channel, in bf16. It follows the formulas of block16/stage.cuh,
// 16 tokens at a time. Blocks pass from role to role through a ring of stages in shared memory:
//
//   role      warps     waits for   does                                             signals
//   load      1         released    walks the jobs; TMA                              loaded
//   prepare   7, or 3   loaded      each takes every n-th block: E Q, E A, D K,      ready
//                                   D B, the triangles and the inverse, on mma.sync
//   advance   8, or 4   ready       U, O and S, with the state's products on wgmma   released
//
// The smaller numbers are for K up to 64, where two thread blocks share a multiprocessor. A thread
// block takes as many value columns as it has channels. TMA pads both with zeros.
#pragma once

#include "kernels/cuda/block16/anchors.cuh"
#include "kernels/cuda/chunk64/sm90/copies.cuh"
#include "kernels/cuda/chunk64/sm90/wgmma.cuh"

namespace recurd::channels
{

using namespace blockwise;

enum class Rule {
    ADDITIVE, // GLA and RWKV-6
    DELTA,    // KDA
    RANK_TWO, // RWKV-7
};

// What an instance of the kernel is for. Templates take it as C.
template <int KEY_DIM, Rule RULE, bool HAS_OUTPUTS>
struct Case {
    static constexpr int K = KEY_DIM;
    static constexpr bool OUTPUTS = HAS_OUTPUTS;
    static constexpr bool DELTA = RULE == Rule::DELTA, RANK_TWO = RULE == Rule::RANK_TWO;
    static constexpr bool SOLVES = DELTA || RANK_TWO; // it has a delta key, and so an inverse

    static constexpr int PANELS = K / Panel::SIDE, KEY_BLOCKS = K / BLOCK;
    static constexpr int ADVANCING = K / BLOCK, PREPARING = ADVANCING - 1; // warps
    static constexpr int THREADS = 2 * ADVANCING * WARP;
    static constexpr int RESIDENT = 2 / PANELS; // thread blocks on a multiprocessor
    static constexpr int STAGES = RANK_TWO ? 5 : PANELS == 1 ? 6 : 9;

    // Loads may land out of order. So that a preparing warp sees every phase of the barriers that
    // it waits at, their number is a multiple of the warps'.
    static constexpr int LOAD_BARRIERS = divide_up(STAGES, PREPARING) * PREPARING;
};

// The first 16 rows of a Panel.
struct alignas(1024) Strip {
    uint4 units[BLOCK * 8];

    DEVICE Panel &panel()
    {
        return *reinterpret_cast<Panel *>(this);
    }

    DEVICE BlockAddress block(int column)
    {
        return panel().block(0, column);
    }
};

// 64 channels of a block, and 64 of its value columns. Preparing changes them in place:
//
//   strip      as loaded                  as prepared   and in a careful block
//   a          the delta key, or else K   E A
//   q          Q                          E Q
//   gates[0]   G                          D K
//   gates[1]   G's second half, in fp32                 the low part of D K
//   v          V                                        the low part of E A
//   k          K, in rank two                           the low part of D B
//   b          B                          D B
struct Strips {
    Strip a, q; // together they are one operand
    Strip gates[2];
    Strip v;
};

struct RankTwoStrips : Strips {
    Strip k, b;
};

template <class C>
using StripsOf = std::conditional_t<C::RANK_TWO, RankTwoStrips, Strips>;

// A block as the right operand of multiply_transposed(), each lane's part in one piece.
class RightOperand
{
  public:
    DEVICE void store(const Fragment &block)
    {
        parts[lane_index()] = {block.pairs[0], block.pairs[2], block.pairs[1], block.pairs[3]};
    }

    DEVICE Fragment load() const
    {
        const uint4 part = parts[lane_index()];
        return {part.x, part.z, part.y, part.w};
    }

  private:
    uint4 parts[WARP];
};

// Only a careful block has the low part.
struct SplitOperand {
    RightOperand high, low;
};

enum Flag : uint32_t {
    ENDS_JOB = 1,
    LEAVES_STATES = 2, // before the block
    NEEDS_CARE = 4,    // from the preparing warp
};

// Of a stage, all but its strips.
template <class C>
struct Notes {
    static constexpr int FINISHED = -1;

    // From the loading warp.
    Job job;
    TokenSpan span; // its rows may be FINISHED
    float rate;     // e^A_log
    uint32_t flags;
    alignas(16) float parameters[C::K]; // a ChannelParameter

    // From the preparing warp.
    float4 decay[C::K / 4];                      // e, in the order of channel_decay()
    PerRow erase, query;                         // the factors on (E A) S, and on O
    PerRow write;                                // on U; as loaded, beta
    SplitOperand triangles[C::RANK_TWO ? 3 : 1]; // by the names below
    Tile<C::SOLVES ? BLOCK : 0> inverse;
    alignas(16) Triangle solved; // N, in U = (I - N)^-1 R
};

enum {
    QUERY_KEY,
    QUERY_B,
    DELTA_K
};

// Of the lanes of a warp. Finding them anew would take longer.
struct StoredSpans {
    uint4 so_far[WARP], own_anchor[WARP], early_anchor[WARP];
};

template <class C>
struct Shared {
    StripsOf<C> strips[C::STAGES][C::PANELS];
    Notes<C> notes[C::STAGES];
    StoredSpans spans[C::DELTA ? 1 : 2]; // by their lag
    uint4 rest_span[WARP];
    uint4 outputs[C::ADVANCING][WARP + 4]; // on their way out
    AsyncBarrier loaded[C::LOAD_BARRIERS], ready[C::STAGES], released[C::STAGES];
};

// The place of the thread block's n-th block of rows, in a ring of COUNT barriers.
template <int COUNT>
struct Turn {
    int index = 0;
    uint32_t parity = 0;

    DEVICE void advance(int steps = 1)
    {
        index += steps;
        parity ^= index >= COUNT;
        index -= index >= COUNT ? COUNT : 0;
    }
};

DEVICE bool has_wide_gates(const Call &call)
{
    return call.inputs[OP_G].data && call.inputs[OP_G].dtype == RECURD_F32;
}

struct Maps {
    CUtensorMap q, k, v, g, a, b;
};

} // namespace recurd::channels

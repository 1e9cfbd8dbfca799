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

#include "kernels/cuda/block16/channel_pass.cuh"
#include "kernels/cuda/chunk64/sm90/copies.cuh"
#include "kernels/cuda/chunk64/sm90/wgmma.cuh"

namespace recurd::channels
{

using namespace blockwise;

// What an instance of the kernel is for.
template <int K, Rule RULE, bool OUTPUTS>
struct Case : BlockCase<bf16, K, RULE, OUTPUTS> {
    static constexpr int PANELS = K / Panel::SIDE;
    static constexpr int ADVANCING = K / BLOCK, PREPARING = ADVANCING - 1; // warps
    static constexpr int THREADS = 2 * ADVANCING * WARP;
    static constexpr int RESIDENT = 2 / PANELS; // thread blocks on a multiprocessor
    static constexpr int STAGES = RULE == Rule::RANK_TWO ? 5 : PANELS == 1 ? 6 : 9;
    static constexpr int LAGS = RULE == Rule::DELTA ? 1 : 2;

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
struct CommonStrips {
    Strip a, q; // together they are one operand
    Strip gates[2];
    Strip v;
};

struct RankTwoStrips : CommonStrips {
    Strip k, b;
};

template <class C>
struct Strips : std::conditional_t<C::RANK_TWO, RankTwoStrips, CommonStrips> {
    DEVICE Strip &holding(Part part)
    {
        if constexpr (C::RANK_TWO) {
            if (part == Part::K || part == Part::DB_LOW)
                return this->k;
            if (part == Part::B || part == Part::DB)
                return this->b;
        }
        return part == Part::Q || part == Part::EQ ? this->q
               : part == Part::DK                  ? this->gates[0]
               : part == Part::DK_LOW              ? this->gates[1]
               : part == Part::EA_LOW              ? this->v
                                                   : this->a;
    }
};

enum Flag : uint32_t {
    ENDS_JOB = 1,
    LEAVES_STATES = 2, // before the block
    WARMS_UP = 4,      // the block precedes the job's own, and has no outputs
    CHECKS_WARMUP = 8, // it is the job's last, and the next share warms up on it
    IS_CAREFUL = 16,   // from the preparing warp
};

// Of a stage, all but its strips. These are from the loading warp, as is beta.
template <class C>
struct Notes : ChannelNotes<C::K, C::RANK_TWO> {
    static constexpr int FINISHED = -1;

    Job job;
    TokenSpan span; // its rows may be FINISHED
    float rate;     // e^A_log
    uint32_t flags;
    alignas(16) float parameters[C::K]; // a ChannelParameter

    // From the preparing warp, for a careful block: the head's V in global memory.
    const bf16 *values;
    int value_rows;
};

template <class C>
struct Shared {
    Strips<C> strips[C::STAGES][C::PANELS];
    Notes<C> notes[C::STAGES];
    Spans<C::LAGS> spans;
    uint4 own_blocks[C::ADVANCING][WARP + 4]; // O on its way out, and a careful block's V
    AsyncBarrier loaded[C::LOAD_BARRIERS], ready[C::STAGES], released[C::STAGES];
    AsyncBarrier reloaded[C::PREPARING];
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

struct Maps {
    CUtensorMap q, k, v, g, a, b;
};

} // namespace recurd::channels

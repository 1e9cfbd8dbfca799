// The chunked kernel for Hopper, for K = V = 128: one block per multiprocessor, in which the steps
// of chunk.cuh form a pipeline. Chunks pass from role to role in three stages of shared memory:
//
//   role      warps   waits for   does                                      signals
//   load      1       released    walks the jobs; TMA; sums the gates       loaded
//   weigh     4       loaded      K K' and Q K'; the factors; P             weighed
//   invert    3       weighed     T, and the verdict                        ready
//   advance   2 x 4   ready       U, O and S, for 64 value columns each     released
//
// Only the last role depends on the chunk before, and its two groups fill each other's gaps on the
// tensor cores. The others run ahead, into the next job too.
#pragma once

#include "kernels/cuda/chunk_inverse.cuh"
#include "kernels/cuda/hopper_copies.cuh"
#include "kernels/cuda/hopper_wgmma.cuh"
#include "kernels/cuda/launch.cuh"

namespace recurd::hopper
{

constexpr int DIM = 128;
constexpr int PANELS = DIM / Panel::SIDE;
constexpr int KEY_BLOCKS = DIM / BLOCK;
constexpr int STAGES = 3;
constexpr int THREADS = 4 * wgmma::GROUP;

enum BarrierNumber {
    WEIGH_BARRIER = 1,
    INVERT_BARRIER,
    ADVANCE_BARRIERS, // one for each group
};

struct Maps {
    CUtensorMap q, k, v, o;
};

struct Tiles {
    KeyPanels keys[PANELS];
    Panel v[PANELS];
    Panel t;
    Panel p;
};

struct Notes {
    ChunkFactors factors;
    Job job;
    bool finished; // there are no more chunks
    AsyncBarrier loaded, weighed, ready, released;
};

struct Shared {
    Tiles tiles[STAGES];
    Panel o[PANELS];
    InverseScratch scratch;
    Notes notes[STAGES];
};

// A role's place in the ring of stages.
struct Cursor {
    int stage = 0;
    uint32_t parity = 0;

    DEVICE void next()
    {
        parity ^= stage == STAGES - 1;
        stage = stage == STAGES - 1 ? 0 : stage + 1;
    }
};

} // namespace recurd::hopper

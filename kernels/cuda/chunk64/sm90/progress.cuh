// How the blocks of a split advance wait for one another within their launch.
//
// A block waits only for work that some block has claimed, and claims work only while it runs. So
// the launch ends however few of its blocks fit the card at a time. Slices wait for no other slice.
#pragma once

#include "kernels/cuda/chunk64/sm90/pipeline.cuh"

namespace recurd::hopper
{

// `jobs_done` counts the summaries in its low half, and the warmups in its high one.
constexpr int ONE_WARMUP = 1 << 16;

DEVICE JobTable::Progress &progress(const Launch &launch)
{
    return launch.workspace.table->progress[blockIdx.y];
}

// Every advancing warp calls this. It publishes all that the warp has written, which takes
// microseconds.
DEVICE void count_done(int &counter, int pieces)
{
    __syncwarp();
    if (lane_index() == 0)
        asm volatile("red.release.gpu.global.add.s32 [%0], %1;" ::"l"(&counter), "r"(pieces)
                     : "memory");
    __syncwarp();
}

// Waits for those bits of a count. One warp calls this, and a barrier follows. It fails after
// seconds, rather than hang the card. With __trap() in C++, ptxas allows the whole kernel far fewer
// registers.
DEVICE void await_done(const int &counter, int pieces, int mask)
{
    asm volatile("{ .reg .pred p; .reg .s32 seen, tries;\n"
                 "  mov.s32 tries, 0;\n"
                 "again:\n"
                 "  ld.acquire.gpu.global.s32 seen, [%0];\n"
                 "  and.b32 seen, seen, %2;\n"
                 "  setp.eq.s32 p, seen, %1;\n"
                 "  @p bra done;\n"
                 "  add.s32 tries, tries, 1;\n"
                 "  setp.lt.s32 p, tries, 1 << 24;\n"
                 "  @p bra again;\n"
                 "  trap;\n"
                 "done: }" ::"l"(&counter),
                 "r"(pieces * ADVANCING_WARPS & mask), "r"(mask)
                 : "memory");
}

} // namespace recurd::hopper

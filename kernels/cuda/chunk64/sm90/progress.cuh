// How the blocks of a split advance wait for one another within their launch.
//
// A block waits only for work that some block has claimed, and claims work only while it runs. So
// the launch ends however few of its blocks fit the card at a time. Slices wait for no other slice.
#pragma once

#include "kernels/cuda/primitives/launch.cuh"

namespace recurd::hopper
{

// Every warp of the advancing groups counts each piece of work as done.
constexpr int ADVANCING_WARPS = 8;

DEVICE bool finds_starts_now(const Launch &launch)
{
    return launch.split != ADVANCE_SPLIT_OFF && launch.pass == Pass::OUTPUTS;
}

DEVICE JobTable::Progress &progress(const Launch &launch)
{
    return launch.workspace.table->progress[blockIdx.y];
}

// Publishes all that this warp has written, which takes microseconds.
DEVICE void count_done(int &counter, int pieces)
{
    __syncwarp();
    if (lane_index() == 0)
        asm volatile("red.release.gpu.global.add.s32 [%0], %1;" ::"l"(&counter), "r"(pieces)
                     : "memory");
    __syncwarp();
}

// One warp calls this, and a barrier follows. It fails after seconds, rather than hang the card.
// With __trap() in C++, ptxas allows the whole kernel far fewer registers.
DEVICE void await_done(const int &counter, int pieces)
{
    asm volatile("{ .reg .pred p; .reg .s32 seen, tries;\n"
                 "  mov.s32 tries, 0;\n"
                 "again:\n"
                 "  ld.acquire.gpu.global.s32 seen, [%0];\n"
                 "  setp.eq.s32 p, seen, %1;\n"
                 "  @p bra done;\n"
                 "  add.s32 tries, tries, 1;\n"
                 "  setp.lt.s32 p, tries, 1 << 24;\n"
                 "  @p bra again;\n"
                 "  trap;\n"
                 "done: }" ::"l"(&counter),
                 "r"(pieces * ADVANCING_WARPS)
                 : "memory");
}

} // namespace recurd::hopper

// Hopper's asynchronous barriers, and the copy engine (TMA) that completes on them.
#pragma once

#include "kernels/cuda/primitives/tiles.cuh"

namespace recurd
{

class AsyncBarrier
{
  public:
    DEVICE void init(int arrivals)
    {
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                     : "memory");
    }

    // One arrival for the whole warp, after everything that its lanes have done.
    DEVICE void arrive_as_warp()
    {
        __syncwarp();
        if (lane_index() == 0)
            asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address()) : "memory");
    }

    DEVICE void expect_bytes(int bytes)
    {
        asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(address()), "r"(bytes)
                     : "memory");
    }

    // Until the phase of this parity is complete. Only a broken pipeline waits for seconds, and
    // then the kernel fails instead of hanging the card. A time to suspend for made short jobs 8%
    // slower.
    DEVICE void wait(uint32_t parity)
    {
        asm volatile("{ .reg .pred p; .reg .u32 tries;\n"
                     "  mbarrier.try_wait.parity.shared.b64 p, [%0], %1;\n"
                     "  @p bra done;\n"
                     "  mov.u32 tries, 0;\n"
                     "again:\n"
                     "  mbarrier.try_wait.parity.shared.b64 p, [%0], %1;\n"
                     "  @p bra done;\n"
                     "  add.u32 tries, tries, 1;\n"
                     "  setp.lt.u32 p, tries, 1 << 24;\n"
                     "  @p bra again;\n"
                     "  trap;\n"
                     "done: }" ::"r"(address()),
                     "r"(parity)
                     : "memory");
    }

    DEVICE uint32_t address() const
    {
        return shared_address(&state);
    }

  private:
    uint64_t state;
};

// True in one lane, in a way that lets the compiler keep a copy's operands in uniform registers.
DEVICE bool elected()
{
    uint32_t chosen;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
                 : "=r"(chosen));
    return chosen;
}

// Makes this thread's writes to shared memory visible to TMA and wgmma.
DEVICE void fence_for_async_reads()
{
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Up to 64 consecutive tokens of a packed tensor. The rest of a panel must read as zeros and not be
// written, though the next sequence lies there. So a tensor's map has, between a head's columns
// and the heads, three axes whose offsets add up to the token:
//
//   axis    size          stride in tokens    coordinate
//   row     DEPTH         1                   DEPTH - rows, so that row `rows` is out of bounds
//   end     tokens + 1    1                   first + rows
//   back    DEPTH + 1     -1                  DEPTH
//
// A stride cannot be negative, but with 2^40 bytes added it is as good: DEPTH of those make 2^64.
struct TokenSpan {
    static constexpr int DEPTH = 1 << 24;
    static constexpr uint64_t STRIDE_MODULUS = uint64_t(1) << 40;

    int first;
    int rows;
};

#define RECURD_BOX(map, head, column, span)                                                        \
    "l"(&map), "r"(column), "r"(TokenSpan::DEPTH - span.rows), "r"(span.first + span.rows),        \
        "r"(TokenSpan::DEPTH), "r"(head)

// One thread calls each of these.

DEVICE void load_panel(Panel &to, const CUtensorMap &map, int head, int column, TokenSpan span,
                       AsyncBarrier &landed)
{
    asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%6], [%0, {%1, %2, %3, %4, %5}], [%7];" ::RECURD_BOX(map, head, column, span),
                 "r"(shared_address(&to)), "r"(landed.address())
                 : "memory");
}

DEVICE void store_panel(const Panel &from, const CUtensorMap &map, int head, int column,
                        TokenSpan span)
{
    asm volatile("cp.async.bulk.tensor.5d.global.shared::cta.bulk_group "
                 "[%0, {%1, %2, %3, %4, %5}], [%6];"
                 "cp.async.bulk.commit_group;" ::RECURD_BOX(map, head, column, span),
                 "r"(shared_address(&from))
                 : "memory");
}

#undef RECURD_BOX

DEVICE void prefetch_map(const CUtensorMap &map)
{
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// Until the panels of this thread's stores may be written again.
DEVICE void await_stored_panels()
{
    asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

} // namespace recurd

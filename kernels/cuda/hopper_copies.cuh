// Hopper's asynchronous barriers, and the copy engine (TMA) that completes on them.
#pragma once

#include "kernels/cuda/tiles.cuh"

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
    // then the kernel fails instead of hanging the card.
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

// Makes this thread's writes to shared memory visible to TMA and wgmma.
DEVICE void fence_for_async_reads()
{
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Up to 64 consecutive tokens of a packed tensor. The rest of a panel must read as zeros and not be
// written, though the next sequence lies there. So the tensor is mapped as overlapping windows of
// 64 rows, one ending at each token, and a box that starts late in its window runs out of bounds.
struct TokenSpan {
    int first;
    int rows;

    DEVICE int row_in_window() const
    {
        return Panel::SIDE - rows;
    }

    DEVICE int window() const
    {
        return first + rows;
    }
};

// One thread calls each of these.

DEVICE void load_panel(Panel &to, const CUtensorMap &map, int column, TokenSpan span,
                       AsyncBarrier &landed)
{
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(shared_address(&to)),
                 "l"(&map), "r"(column), "r"(span.row_in_window()), "r"(span.window()),
                 "r"(landed.address())
                 : "memory");
}

DEVICE void prefetch_panel(const CUtensorMap &map, int column, TokenSpan span)
{
    asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map),
                 "r"(column), "r"(span.row_in_window()), "r"(span.window()));
}

DEVICE void prefetch_bytes(const void *from, int bytes)
{
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

DEVICE void prefetch_map(const CUtensorMap &map)
{
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

DEVICE void store_panel(const Panel &from, const CUtensorMap &map, int column, TokenSpan span)
{
    asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];"
                 "cp.async.bulk.commit_group;" ::"l"(&map),
                 "r"(column), "r"(span.row_in_window()), "r"(span.window()),
                 "r"(shared_address(&from))
                 : "memory");
}

// Until the panels of this thread's stores may be written again.
DEVICE void await_stored_panels()
{
    asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

} // namespace recurd

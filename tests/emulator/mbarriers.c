/*
 * A barrier's word in shared memory holds its number among the block's. A warp whose try_wait fails
 * sleeps until something happens at that barrier, so a wait that cannot end shows as a deadlock.
 */
#include "tests/emulator/mbarriers.h"

struct mbarrier *mbarrier_at(struct warp *warp, int lane, uint32_t address)
{
    uint64_t number;
    memcpy(&number, memory_shared(warp, lane, address, sizeof number), sizeof number);
    if (number >= (uint64_t)warp->block->mbarrier_count)
        fault(warp, lane, "no mbarrier has been initialised at %#x", address);
    return &warp->block->mbarriers[number];
}

static void wake(struct block *block, struct mbarrier *barrier)
{
    EACH_OF (i, barrier->sleepers)
        block->warps[i].at_barrier = false;
    barrier->sleepers = 0;
}

static void check_phase(struct block *block, struct mbarrier *barrier)
{
    if (barrier->missing > 0 || barrier->missing_bytes != 0)
        return;
    barrier->missing = barrier->expected;
    barrier->parity ^= 1;
    races_merge(barrier->completed_clocks, barrier->arrived_clocks);
    wake(block, barrier);
}

void mbarrier_send(struct warp *warp, int lane, struct mbarrier *barrier, char *to,
                   const void *data)
{
    struct transfer *transfer = APPEND(barrier->transfers, barrier->transfer_count);
    *transfer = (struct transfer){.to = to, .bytes = sizeof transfer->data};
    memcpy(transfer->data, data, sizeof transfer->data);
    races_check(warp, lane, to, sizeof transfer->data, true);
    memset(to, POISON, sizeof transfer->data);
    wake(warp->block, barrier);
}

void mbarrier_publish(struct warp *warp, struct mbarrier *barrier)
{
    warp->clocks[warp->index]++;
    races_merge(barrier->arrived_clocks, warp->clocks);
}

static void land_transfers(struct block *block, struct mbarrier *barrier)
{
    for (int i = 0; i < barrier->transfer_count; i++) {
        const struct transfer *transfer = &barrier->transfers[i];
        memcpy(transfer->to, transfer->data, transfer->bytes);
        barrier->missing_bytes -= transfer->bytes;
    }
    barrier->transfer_count = 0;
    check_phase(block, barrier);
}

static struct mbarrier *named(struct warp *warp, const struct instruction *in, int lane,
                              int operand)
{
    return mbarrier_at(warp, lane, OPERAND(operand)[lane] + in->offsets[0]);
}

static void arrive(struct warp *warp, int lane, struct mbarrier *barrier, int count)
{
    if (count > barrier->missing)
        fault(warp, lane, "more threads arrive than the mbarrier expects");
    mbarrier_publish(warp, barrier);
    barrier->missing -= count;
    check_phase(warp->block, barrier);
}

INSTRUCTION("mbarrier.init.b64", FLOW_NEXT)
{
    struct block *block = warp->block;
    EACH_OF (lane, warp->active) {
        const uint64_t number = block->mbarrier_count;
        const int expected = (int)OPERAND(1)[lane];
        *APPEND(block->mbarriers, block->mbarrier_count) =
            (struct mbarrier){.expected = expected, .missing = expected};
        memcpy(memory_shared(warp, (int)lane, OPERAND(0)[lane] + in->offsets[0], sizeof number),
               &number, sizeof number);
    }
}

INSTRUCTION("mbarrier.arrive.b64", FLOW_NEXT)
{
    EACH_OF (lane, warp->active)
        arrive(warp, (int)lane, named(warp, in, (int)lane, 1),
               in->count > 2 ? (int)OPERAND(2)[lane] : 1);
}

INSTRUCTION("mbarrier.expect_tx.b64", FLOW_NEXT)
{
    EACH_OF (lane, warp->active)
        named(warp, in, (int)lane, 0)->missing_bytes += (int)OPERAND(1)[lane];
}

INSTRUCTION("mbarrier.arrive.expect_tx.b64", FLOW_NEXT)
{
    EACH_OF (lane, warp->active) {
        struct mbarrier *barrier = named(warp, in, (int)lane, 1);
        barrier->missing_bytes += (int)OPERAND(2)[lane];
        arrive(warp, (int)lane, barrier, 1);
    }
}

/* Only a whole warp can sleep, so all of its lanes must come here. */
INSTRUCTION("mbarrier.try_wait.parity.b64", FLOW_WARP)
{
    EACH_OF (lane, warp->active) {
        struct mbarrier *barrier = named(warp, in, (int)lane, 1);
        if (barrier->transfer_count > 0)
            land_transfers(warp->block, barrier);
        const bool complete = barrier->parity != (OPERAND(2)[lane] & 1);
        OPERAND(0)[lane] = complete;
        if (complete) {
            races_merge(warp->clocks, barrier->completed_clocks);
        } else {
            barrier->sleepers |= 1U << warp->index;
            warp->at_barrier = true;
        }
    }
}

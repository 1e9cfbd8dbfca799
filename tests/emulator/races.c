/*
 * Finds accesses to shared memory that nothing orders, whichever ran first.
 *
 * A warp's clock ticks at __syncwarp() and at barriers, which also tell warps of each other's
 * clocks. Shuffles, votes and matrix instructions order no memory. An earlier access is ordered if
 * it is the thread's own, or if the warp knows of a later tick.
 */
#include "tests/emulator/block.h"

#include <stdio.h>

enum {
    SEVERAL_LANES = LANES
};

static bool is_ordered(const struct warp *warp, int lane, const struct access *earlier)
{
    return !earlier->instruction || earlier->clock < warp->clocks[earlier->warp] ||
           (earlier->warp == warp->index && earlier->lane == lane);
}

static void require_order(const struct warp *warp, int lane, const struct access *earlier,
                          const char *kind)
{
    if (is_ordered(warp, lane, earlier))
        return;
    fprintf(stderr, "  the earlier %s, by warp %d:\n", kind, earlier->warp);
    instruction_print(warp->block->grid->program, earlier->instruction);
    fault(warp, lane, "it races with a %s of shared memory, for want of %s", kind,
          earlier->warp == warp->index ? "__syncwarp()" : "a barrier");
}

static void note_read(struct history *history, struct access now)
{
    const struct access last = history->reads[0];
    if (last.warp != now.warp)
        history->reads[1] = last;
    else if (last.instruction && last.clock == now.clock && last.lane != now.lane)
        now.lane = SEVERAL_LANES;
    history->reads[0] = now;
}

void races_check(const struct warp *warp, int lane, const char *place, size_t bytes, bool writes)
{
    const struct block *block = warp->block;
    const size_t offset = (uintptr_t)place - (uintptr_t)block->shared;
    if (!block->histories || offset >= block->shared_end)
        return;
    const struct access now = {warp->current, warp->clocks[warp->index], (uint8_t)warp->index,
                               (uint8_t)lane};
    for (struct history *history = &block->histories[offset]; bytes > 0; bytes--, history++) {
        /* Threads that store by one instruction are taken to agree, as in raising a flag. */
        if (!writes || history->write.instruction != now.instruction)
            require_order(warp, lane, &history->write, "write");
        if (writes) {
            require_order(warp, lane, &history->reads[0], "read");
            require_order(warp, lane, &history->reads[1], "read");
            history->write = now;
        } else {
            note_read(history, now);
        }
    }
}

void races_merge(uint32_t *clocks, const uint32_t *others)
{
    for (int i = 0; i < MAX_WARPS; i++)
        clocks[i] = others[i] > clocks[i] ? others[i] : clocks[i];
}

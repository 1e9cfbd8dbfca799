/*
 * Finds accesses to shared memory that nothing orders, whichever ran first.
 *
 * A warp's clock ticks at __syncwarp() and at barriers, which also tell warps of each other's
 * clocks. Shuffles, votes and matrix instructions order no memory. An earlier access is ordered if
 * it is the thread's own, or if the warp knows of a later tick.
 *
 * The check is exact to the byte. But the bytes of a line share one history until a narrower access
 * tells them apart, so a vector load usually costs as little as a load of one byte.
 */
#include "tests/emulator/block.h"

#include <immintrin.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    SEVERAL_LANES = LANES,
    ELSEWHERE = 0, /* as an offset: not in shared memory, which starts at SHARED_START */
    LINE_BYTES = 16
};

struct access {
    uint32_t clock; /* 0, which is before every tick, if there has been no access */
    uint8_t warp, lane;
    const struct instruction *instruction;
};

struct history {
    struct access write, reads[2]; /* the last read, and the last by another warp */
};

struct line {
    int halvings; /* each of the first 2^halvings parts is for LINE_BYTES >> halvings bytes */
    struct history parts[LINE_BYTES];
};

struct line *races_create(size_t shared_bytes)
{
    const size_t count = shared_bytes / LINE_BYTES + 1;
    struct line *lines = malloc(count * sizeof *lines);
    if (!lines)
        die("out of memory");
    for (size_t i = 0; i < count; i++) {
        lines[i].halvings = 0;
        lines[i].parts[0] = (struct history){0};
    }
    return lines;
}

void races_start_block(struct block *block)
{
    uint32_t clocks[MAX_WARPS] = {0};
    for (int i = 0; i < block->warp_count; i++)
        clocks[i] = block->warps[i].clocks[i] + 1;
    for (int i = 0; i < block->warp_count; i++)
        races_merge(block->warps[i].clocks, clocks);
}

void races_merge(uint32_t *clocks, const uint32_t *others)
{
    for (int i = 0; i < MAX_WARPS; i++)
        clocks[i] = others[i] > clocks[i] ? others[i] : clocks[i];
}

static _Noreturn void report(const struct warp *warp, int lane, const struct access *earlier,
                             const char *kind)
{
    fprintf(stderr, "  the earlier %s, by warp %d:\n", kind, earlier->warp);
    instruction_print(warp->block->grid->program, earlier->instruction);
    fault(warp, lane == SEVERAL_LANES ? __builtin_ctz(warp->active) : lane,
          "it races with a %s of shared memory, for want of %s", kind,
          earlier->warp == warp->index ? "__syncwarp()" : "a barrier");
}

static inline void require_order(const struct warp *warp, int lane, const struct access *earlier,
                                 const char *kind)
{
    if (earlier->clock >= warp->clocks[earlier->warp] &&
        (earlier->warp != warp->index || earlier->lane != lane))
        report(warp, lane, earlier, kind);
}

static inline void note_read(const struct warp *warp, struct history *history, struct access now)
{
    require_order(warp, now.lane, &history->write, "write");
    const struct access *last = &history->reads[0];
    if (last->warp != now.warp)
        history->reads[1] = *last;
    else if (last->clock == now.clock && last->lane != now.lane)
        now.lane = SEVERAL_LANES;
    history->reads[0] = now;
}

static inline void note_write(const struct warp *warp, struct history *history, struct access now)
{
    /* Threads that store by one instruction are taken to agree, as in raising a flag. */
    if (history->write.instruction != now.instruction)
        require_order(warp, now.lane, &history->write, "write");
    require_order(warp, now.lane, &history->reads[0], "read");
    require_order(warp, now.lane, &history->reads[1], "read");
    history->write = now;
}

static void halve(struct line *line)
{
    for (int part = (2 << line->halvings) - 1; part > 0; part--)
        line->parts[part] = line->parts[part / 2];
    line->halvings++;
}

/* Notes an access of `bytes`, a power of two up to a line, at a multiple of that. */
static inline void note(const struct warp *warp, int lane, size_t offset, size_t bytes, bool writes)
{
    const struct access now = {warp->clocks[warp->index], (uint8_t)warp->index, (uint8_t)lane,
                               warp->current};
    struct line *line = &warp->block->lines[offset / LINE_BYTES];
    while (bytes << line->halvings < LINE_BYTES)
        halve(line);
    struct history *history = &line->parts[(offset % LINE_BYTES << line->halvings) / LINE_BYTES];
    for (size_t parts = (bytes << line->halvings) / LINE_BYTES; parts > 0; parts--, history++) {
        if (writes)
            note_write(warp, history, now);
        else
            note_read(warp, history, now);
    }
}

void races_check(const struct warp *warp, int lane, const char *place, size_t bytes, bool writes)
{
    const struct block *block = warp->block;
    size_t offset = (uintptr_t)place - (uintptr_t)block->shared;
    if (!block->lines || offset >= block->shared_end)
        return;
    const size_t piece = (size_t)1 << __builtin_ctzl(offset | bytes | LINE_BYTES);
    for (const size_t end = offset + bytes; offset < end; offset += piece)
        note(warp, lane, offset, piece, writes);
}

static uint32_t lanes_at(const uint32_t *offsets, uint32_t offset)
{
    uint32_t lanes = 0;
    for (int i = 0; i < LANES; i += 8) {
        const __m256i some = _mm256_loadu_si256((const __m256i *)(offsets + i));
        lanes |= (uint32_t)_mm256_movemask_ps(
                     (__m256)_mm256_cmpeq_epi32(some, _mm256_set1_epi32((int)offset)))
                 << i;
    }
    return lanes;
}

void races_check_lanes(const struct warp *warp, char **places, size_t bytes, bool writes)
{
    const struct block *block = warp->block;
    if (!block->lines)
        return;
    uint32_t offsets[LANES], left = warp->active;
    EACH_LANE (lane) {
        const size_t offset = (uintptr_t)places[lane] - (uintptr_t)block->shared;
        offsets[lane] = offset < block->shared_end ? (uint32_t)offset : ELSEWHERE;
    }
    left &= ~lanes_at(offsets, ELSEWHERE);
    while (left) {
        /* Lanes that read the same bytes, as they often do, are noted as one. */
        const int first = __builtin_ctz(left);
        const uint32_t lanes = writes ? 1U << first : left & lanes_at(offsets, offsets[first]);
        note(warp, lanes == 1U << first ? first : SEVERAL_LANES, offsets[first], bytes, writes);
        left &= ~lanes;
    }
}

#include "server/request/heap.h"

#include <malloc.h>

enum {
    TICK_MS = 1000,
    LEAST_FALL_BYTES = 1 << 20
};

/*
 * With an arena for each thread, each would keep the most that it ever held, and malloc_trim()
 * cannot shorten any but the first. Messages are freed by another thread than made them, so those
 * arenas would be shared anyway.
 */
void heap_configure(void)
{
#ifdef __GLIBC__
    mallopt(M_ARENA_MAX, 1);
    mallopt(M_MMAP_THRESHOLD, 32 << 20);
    mallopt(M_TRIM_THRESHOLD, 128 << 20);
#endif
}

static void trim(uv_work_t *work)
{
    (void)work;
#ifdef __GLIBC__
    malloc_trim(0);
#endif
}

static void on_trimmed(uv_work_t *work, int cancelled)
{
    (void)cancelled;
    ((struct heap *)work->data)->trimming = false;
}

static void on_tick(uv_timer_t *ticker)
{
    struct heap *heap = ticker->data;
    if (!heap->trimming && heap->peak_bytes >= 2 * heap->recent_bytes + LEAST_FALL_BYTES) {
        heap->peak_bytes = heap->recent_bytes;
        heap->trimming = uv_queue_work(ticker->loop, &heap->trim, trim, on_trimmed) == 0;
        for (size_t i = 0; i < LANE_COUNT; i++)
            heap->scheduler->lanes[i].owes_trim = true;
    }
    heap->recent_bytes = heap->load_bytes;
}

void heap_init(struct heap *heap, uv_loop_t *loop, struct scheduler *scheduler)
{
    *heap = (struct heap){.scheduler = scheduler, .ticker.data = heap, .trim.data = heap};
    uv_timer_init(loop, &heap->ticker);
    uv_timer_start(&heap->ticker, on_tick, TICK_MS, TICK_MS);
}

void heap_note_load(struct heap *heap, int64_t bytes)
{
    heap->load_bytes = bytes;
    if (bytes > heap->recent_bytes)
        heap->recent_bytes = bytes;
    if (bytes > heap->peak_bytes)
        heap->peak_bytes = bytes;
}

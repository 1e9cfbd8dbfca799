/*
 * Tunes malloc for messages. Every message is a new allocation, and reusing freed memory spares a
 * page fault for each 4 KiB. So the heap keeps what is freed while the load lasts, and gives it
 * back once the load has fallen. Nothing here can fail.
 */
#ifndef SERVER_REQUEST_HEAP_H
#define SERVER_REQUEST_HEAP_H

#include "server/sched/scheduler.h"

#include <stdbool.h>
#include <stdint.h>
#include <uv.h>

struct heap {
    struct scheduler *scheduler; /* its lanes are trimmed too */
    uv_timer_t ticker;
    uv_work_t trim;
    bool trimming;
    int64_t load_bytes;
    int64_t recent_bytes; /* the highest load since the last tick */
    int64_t peak_bytes;   /* the highest since the last trim */
};

/* Before the process has a second thread. */
void heap_configure(void);

/* The rest is for the loop's thread. The handle is closed with the loop. */
void heap_init(struct heap *heap, uv_loop_t *loop, struct scheduler *scheduler);

/* The load is the bytes of all open requests. */
void heap_note_load(struct heap *heap, int64_t bytes);

#endif

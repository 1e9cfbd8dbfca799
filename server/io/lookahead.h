/*
 * Brings the two ends of files into the page cache, on a thread of its own. The disk then has many
 * reads to work on at once, where their reader would wait for one after another.
 * It is only a hint, so failures are ignored.
 */
#ifndef SERVER_IO_LOOKAHEAD_H
#define SERVER_IO_LOOKAHEAD_H

#include "cache/io.h"

#include <pthread.h>
#include <stdbool.h>

/* Zero is idle. One thread at a time may call these. */
struct lookahead {
    bool running;
    pthread_t thread;
    int folder;
    struct io_names files;
};

/* Waits for the batch before. `folder` must stay open until this one is awaited. It cannot fail. */
void lookahead_start(struct lookahead *lookahead, int folder, const struct io_names *files);
void lookahead_await(struct lookahead *lookahead);

#endif

/*
 * Gives removed files' blocks back, on a thread of its own, by closing their last descriptors.
 * Where the file system discards them at once, that keeps the disk about as busy as reading them
 * would. So it waits for a pause in the reads, unless the room is needed.
 */
#ifndef SERVER_IO_RECLAIMER_H
#define SERVER_IO_RECLAIMER_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <uv.h>

enum {
    RECLAIMER_MOST_FILES = 16,
    RECLAIMER_PAUSE_MS = 10
};

/* One thread at a time may call these. All but the first two need it to be running. */
struct reclaimer {
    bool running;
    uv_thread_t thread;
    uv_mutex_t mutex; /* guards all below */
    uv_cond_t changed;
    int files[RECLAIMER_MOST_FILES];    /* oldest first; it stays here while it is being closed */
    size_t bytes[RECLAIMER_MOST_FILES]; /* of each */
    size_t count;
    size_t most_left; /* any more than this are closed without a pause */
    int32_t readers;
    int64_t due_ns;
    bool stopping;
};

/* Returns an errno value, or 0. */
int reclaimer_start(struct reclaimer *reclaimer);

/* Closes what is left. */
void reclaimer_stop(struct reclaimer *reclaimer);

/* Takes over the descriptor. If it holds its most already, this waits for the oldest to go. */
void reclaimer_take(struct reclaimer *reclaimer, int file, size_t bytes);

/* Any thread may call this. */
size_t reclaimer_held_bytes(struct reclaimer *reclaimer);

/* Any thread may say that it begins or ends a read. */
void reclaimer_note_reading(struct reclaimer *reclaimer, bool reading);

/* Returns once all are closed. */
void reclaimer_drain(struct reclaimer *reclaimer);

#endif

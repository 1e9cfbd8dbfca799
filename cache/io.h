/*
 * All that the cache needs from outside: clocks, two threads, copies between tiers, and one folder
 * on a disk. The daemon supplies the real ones, and tests/sim ones that fail and lose power.
 */
#ifndef CACHE_IO_H
#define CACHE_IO_H

#include "protocol/base/error.h"
#include "protocol/ops/op.h"

#include <stdint.h>

enum {
    IO_ALIGNMENT = 4096, /* of every buffer and offset that is read or written */
    IO_NAME_BYTES = 48,
    IO_MOST_EXPECTED = 256
};

/* They are apart so that a copy between memories never waits for the disk. */
enum io_thread {
    IO_THREAD_MEMORY,
    IO_THREAD_DISK,
    IO_THREAD_COUNT
};

typedef void io_work_fn(void *argument);

/* Returns an errno value, which ends the listing, or 0. */
typedef int io_visit_fn(void *argument, const char *name);

struct io_names {
    char names[IO_MOST_EXPECTED][IO_NAME_BYTES];
    size_t count;
};

struct cache_io {
    void *context;

    /* On the loop. */
    int64_t (*now_ms)(void *context);  /* monotonic */
    int64_t (*date_us)(void *context); /* since 1970 */
    void (*warn)(void *context, const char *message);

    /* Runs `work` on a thread that is idle, and later `done` on the loop. */
    void (*run)(void *context, enum io_thread thread, io_work_fn *work, io_work_fn *done,
                void *argument);

    /* On that thread. A copy is queued, and must be awaited. One from NULL writes zeros. */
    recurd_status (*copy)(void *context, enum io_thread thread, void *to, const void *from,
                          size_t bytes, struct error *error);
    recurd_status (*await_copies)(void *context, enum io_thread thread, struct error *error);

    /* Only if the cache has folding rooms. A fold is queued among the thread's copies. */
    size_t (*ring_bytes)(void *context, const struct op_shape *shape);
    recurd_status (*fold)(void *context, enum io_thread thread, const struct op_shape *shape,
                          void *block, void *ring, struct error *error);

    /*
     * On the disk's thread, or before there is any work. Each returns an errno value, or 0. One
     * file is open at a time, and has at most one read or write started and not finished. A buffer
     * has room for its bytes rounded up to IO_ALIGNMENT.
     */
    int (*open)(void *context, const char *name, size_t *bytes);
    int (*create)(void *context, const char *name, size_t bytes);
    int (*start_read)(void *context, void *buffer, size_t bytes, size_t offset);
    int (*start_write)(void *context, const void *buffer, size_t bytes, size_t offset);
    int (*finish)(void *context); /* returns 0 if nothing was started */
    int (*sync)(void *context);
    int (*close)(void *context);

    int (*rename)(void *context, const char *from, const char *to);
    int (*remove)(void *context, const char *name);
    int (*sync_folder)(void *context);
    int (*list)(void *context, io_visit_fn *visit, void *argument);

    /* A hint, which may be NULL: the start and the end of these files will soon be read. */
    void (*expect)(void *context, const struct io_names *files);

    /*
     * May be NULL. On the loop, while the memory thread is idle: queues a copy from pinned memory.
     * It runs beside that thread's next copies, in no order with them, and is awaited with them.
     */
    recurd_status (*copy_ahead)(void *context, void *to, const void *from, size_t bytes,
                                struct error *error);
};

#endif

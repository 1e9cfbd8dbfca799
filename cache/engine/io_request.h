/*
 * An I/O request is the part of an operation that runs on a thread: a copy between memories, a read
 * or a write of a file, or a sweep. Each thread takes its requests in order. Its work reads only
 * the request and what never changes; all bookkeeping is done on the loop, before it starts and
 * once it completes. The loop also queues a restore's copy from host memory, which the thread then
 * only awaits.
 */
#ifndef CACHE_ENGINE_IO_REQUEST_H
#define CACHE_ENGINE_IO_REQUEST_H

#include "cache/cache.h"

struct cache_op;

struct span {
    void *to;
    const void *from; /* NULL for zeros */
    size_t bytes;
};

/* The original and the copy, each of them NULL unless it lies on the device with rings. */
struct io_request_rings {
    const struct model *model;
    const char *from;
    char *to;
};

struct io_request {
    enum io_thread thread;
    recurd_status (*work)(struct cache_op *op, struct error *error);
    void (*on_complete)(struct cache_op *op); /* NULL, or runs after any outcome */

    struct snapshot *source; /* NULL, or is kept where it is until the request has completed */
    bool reads_file; /* of the source; `disk_file` is chosen when the request's time comes */
    struct disk_file *disk_file;
    bool reads_slot; /* with no source: the first span is from the states in the sequence's slot */
    struct io_request_rings rings; /* filled in as the request starts */

    /* Room that is backed first. The request keeps it until it has succeeded. */
    bool has_place;
    struct place place;
    struct snapshot *target; /* NULL, or then gets the place, or the file, as a copy */

    struct span spans[2];
    size_t offset; /* in the source, of the first span */

    /* For a file that is written. */
    struct disk_file *written;
    char *id; /* owned; may be NULL */
    struct checkpoint *described;
    const struct state_draft *drafts;
    size_t file_bytes;
};

/* Returns RECURD_OK. */
recurd_status io_request_start(struct cache_op *op, struct io_request request);

/* Copies the spans. The thread and the work are filled in. */
recurd_status io_request_copy(struct cache_op *op, struct io_request request);

/*
 * Copies the first span, whose `from` is filled in, from the source's fastest tier. If a file turns
 * out to be damaged, it is set aside, and the request completes with RECURD_DAMAGED; but the
 * operation goes on.
 */
recurd_status io_request_fetch(struct cache_op *op, struct io_request request);

static inline bool io_request_any_running(const struct cache *cache)
{
    return !STAILQ_EMPTY(&cache->io_requests[IO_THREAD_MEMORY]) ||
           !STAILQ_EMPTY(&cache->io_requests[IO_THREAD_DISK]);
}

/* For the work. Whatever was queued must be awaited, even after a failure. */
recurd_status io_request_queue_copy(const struct cache_op *op, struct span span,
                                    struct error *error);

/* Returns the first failure: `queued`, or its own. */
recurd_status io_request_await(const struct cache_op *op, recurd_status queued,
                               struct error *error);

#endif

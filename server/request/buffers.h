/*
 * The callers' shared buffers. A buffer takes its room on the loop, is allocated and pinned on the
 * buffers' worker, and is freed there after its last reference. Taking room fails with `full`.
 * Loop thread only.
 */
#ifndef SERVER_REQUEST_BUFFERS_H
#define SERVER_REQUEST_BUFFERS_H

#include "cache/cache.h"
#include "server/sched/worker.h"

struct buffer {
    LIST_ENTRY(buffer) link; /* in its tether, once the caller has been told of it */
    struct buffers *buffers;
    int64_t number;
    int64_t references; /* the tether's, and one for each use by a request */
    struct buffer_memory memory;
    struct chore freeing;
};

struct buffers {
    struct device *device;
    struct cache *cache;
    struct worker worker;     /* apart from the cache's, since pinning a large buffer takes long */
    struct transfer transfer; /* the worker's */
    size_t max_host_bytes;
    size_t host_bytes;
    int64_t count;
    int64_t latest_number;
};

/* Destroy the buffers even if this fails, once all are dropped and the worker is idle. */
recurd_status buffers_init(struct buffers *buffers, uv_loop_t *loop, struct device *device,
                           struct cache *cache, size_t max_host_bytes, struct error *error);
void buffers_destroy(struct buffers *buffers);

/* Takes room for a buffer that has one reference and is not yet backed. */
recurd_status buffers_reserve(struct buffers *buffers, bool on_device, size_t bytes,
                              struct buffer **buffer, struct error *error);

/* With the last reference the room is free at once, and the memory soon after. Takes NULL. */
void buffer_drop(struct buffer *buffer);

#endif

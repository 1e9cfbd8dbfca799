/*
 * Pinned host memory: one range of addresses, pinned block by block as it fills and never given
 * back, since pinning is many times slower than copying.
 * Taking room fails if no gap is large enough, and pinning fails if the system refuses.
 */
#ifndef CACHE_MEMORY_HOST_H
#define CACHE_MEMORY_HOST_H

#include "cache/memory/extents.h"
#include "kernels/device.h"

#include <pthread.h>

struct host {
    struct device *device;
    char *base; /* aligned to a page; NULL if there are no bytes */
    size_t bytes;
    struct extents extents;
    size_t takes_left;

    pthread_mutex_t pinning;
    size_t pinned_bytes;
};

/* The memory must be destroyed even if this fails. */
recurd_status host_init(struct host *host, struct device *device, size_t bytes,
                        struct error *error);
void host_destroy(struct host *host);

/* Bookkeeping alone, on the loop's thread. */
bool host_take(struct host *host, size_t bytes, struct extent *extent);
void host_give_back(struct host *host, struct extent extent);

/* Pins all up to `end`. Any thread may call this, and it may wait for the device. */
recurd_status host_pin(struct host *host, size_t end, struct error *error);

/* How many of these bytes one copy may span: a GPU refuses one across two pinned blocks. */
size_t host_run_bytes(const struct host *host, const void *address, size_t bytes);

#endif

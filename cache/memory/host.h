/*
 * Pinned host memory: one range of addresses, pinned block by block as it fills and never given
 * back, since pinning is many times slower than copying.
 * Taking room fails if no gap is large enough, and pinning fails if the system refuses.
 */
#ifndef CACHE_MEMORY_HOST_H
#define CACHE_MEMORY_HOST_H

#include "cache/memory/extents.h"
#include "kernels/device.h"

struct host {
    struct device *device;
    char *base; /* aligned to a page; NULL if there are no bytes */
    size_t bytes;
    bool is_shared; /* other processes can map the descriptor, but only to read */
    int descriptor;
    struct host_block *blocks;

    struct extents extents;
    size_t takes_left;
    size_t reached_bytes; /* the end of the furthest room that was ever taken */
    size_t ahead_bytes;   /* how far host_next_to_pin() has got */
};

/*
 * Memory that is to be `shared` stays private where the system cannot share it. It must be
 * destroyed even if this fails.
 */
recurd_status host_init(struct host *host, struct device *device, size_t bytes, bool shared,
                        struct error *error);
void host_destroy(struct host *host);

/* Bookkeeping alone, on the loop's thread, like the next. */
bool host_take(struct host *host, size_t bytes, struct extent *extent);
void host_give_back(struct host *host, struct extent extent);

/*
 * Names, once each, the blocks that will soon be needed if the memory goes on filling, or if some
 * of the `stored_bytes` below it come up.
 */
bool host_next_to_pin(struct host *host, size_t stored_bytes, struct extent *block);

/* Pins the blocks of an extent. Any thread may call this, and it may wait for the device. */
recurd_status host_pin(struct host *host, struct extent extent, struct error *error);

static inline bool host_has(const struct host *host, const void *address)
{
    return (uintptr_t)address - (uintptr_t)host->base < host->bytes;
}

/* How many of these bytes one copy may span: a GPU refuses one across two pinned blocks. */
size_t host_run_bytes(const struct host *host, const void *address, size_t bytes);

#endif

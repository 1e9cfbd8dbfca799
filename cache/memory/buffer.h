/*
 * Memory that the daemon allocates and one caller maps: a sealed memfd on the host, or an arena of
 * one block on the device. Neither can shrink under the daemon, and neither is ever reused, so a
 * caller that writes to one after giving it up harms nobody.
 *
 * These calls wait for the device, so they run on a worker.
 * They fail if the system or the device has no such memory left.
 */
#ifndef CACHE_MEMORY_BUFFER_H
#define CACHE_MEMORY_BUFFER_H

#include "cache/memory/transfer.h"

struct buffer_memory {
    bool on_device;
    size_t bytes; /* whole pages, or whole blocks of the device */
    char *data;
    struct device_arena *arena;
    bool pinned;
};

/* Backs and clears memory that has its kind and size. It must be released even if this fails. */
recurd_status buffer_back(struct buffer_memory *memory, struct transfer *transfer, int *descriptor,
                          struct error *error);
void buffer_release(struct buffer_memory *memory, struct device *device);

/* A memfd with all its pages, sealed against resizing, and mapped. The caller closes and unmaps. */
recurd_status buffer_map_sealed(size_t bytes, void **data, int *descriptor, struct error *error);

#endif

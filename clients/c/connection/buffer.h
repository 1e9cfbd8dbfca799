/*
 * Shared buffers. The daemon allocates one and sends its descriptor over the tether, and this
 * process maps it. If the mapping fails, the daemon's buffer is freed again.
 */
#ifndef CLIENTS_C_CONNECTION_BUFFER_H
#define CLIENTS_C_CONNECTION_BUFFER_H

#include "clients/c/client.h"

struct recurd_buffer {
    LIST_ENTRY(recurd_buffer) link;
    recurd_client *client;
    struct tether *tether;
    int64_t number;
    char *data;
    size_t bytes; /* as asked for */
    size_t mapped_bytes;
    char daemon_device[sizeof((struct device_info){0}).uuid];
    struct device *device; /* NULL for host memory, like the next */
    struct device_arena *arena;
};

/* For the library's own use: such a buffer is in no list, and has no reference to its client. */
recurd_status buffer_create(recurd_client *client, recurd_memory memory, size_t bytes,
                            recurd_buffer **buffer, struct error *error);
void buffer_destroy(recurd_buffer *buffer);

/* The client's buffer that holds this address, or NULL. */
const recurd_buffer *buffer_find(const recurd_client *client, const void *address);

static inline bool buffer_is_on_gpu(const recurd_buffer *buffer)
{
    return buffer->device && device_describe(buffer->device)->kind != DEVICE_CPU;
}

#endif

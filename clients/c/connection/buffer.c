#include "clients/c/connection/buffer.h"

#include "clients/c/kernels/devices.h"
#include "protocol/base/size.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

const recurd_buffer *buffer_find(const recurd_client *client, const void *address)
{
    const recurd_buffer *buffer = LIST_FIRST(&client->buffers);
    while (buffer && (uintptr_t)address - (uintptr_t)buffer->data >= buffer->mapped_bytes)
        buffer = LIST_NEXT(buffer, link);
    return buffer;
}

/* A client's buffers share one tether, for as long as that daemon lives. NULL is a failure. */
static struct tether *obtain_tether(recurd_client *client, struct error *error)
{
    if (client_ensure_link(client, error))
        return NULL;
    if (!client->tether || tether_is_cut(client->tether)) {
        tether_drop(client->tether);
        client->tether = NULL;
        tether_connect(&client->address, client->timeout_ms, &client->tether, error);
    }
    return client->tether;
}

static recurd_status map_on_host(recurd_buffer *buffer, int descriptor, struct error *error)
{
    void *data =
        mmap(NULL, buffer->mapped_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (data == MAP_FAILED)
        return error_set(error, RECURD_NO_MEMORY, "cannot map a buffer of %s: %s",
                         size_text(buffer->mapped_bytes).text, strerror(errno));
    buffer->data = data;
    return RECURD_OK;
}

static recurd_status map_on_device(recurd_buffer *buffer, int descriptor, struct error *error)
{
    const struct device_block block = {.descriptor = descriptor, .bytes = buffer->mapped_bytes};
    if (devices_get(buffer->daemon_device, &buffer->device, error))
        return error_wrap(error, "this process cannot use the daemon's device");
    if (device_arena_create(buffer->device, block.bytes, &buffer->arena, error) ||
        device_arena_import(buffer->arena, &block, error))
        return error->status;
    buffer->data = device_arena_base(buffer->arena);
    /* Pinning now spares the first advance. If it fails, an advance with a stream says why. */
    struct error later;
    tether_pin(buffer->tether, buffer->device, &later);
    return RECURD_OK;
}

static recurd_status obtain(recurd_buffer *buffer, recurd_memory memory, struct error *error)
{
    const struct create_buffer_request request = {
        buffer->tether->token, memory == RECURD_MEMORY_DEVICE ? "device" : "host",
        (int64_t)buffer->bytes};
    const struct create_buffer_reply *reply =
        client_ask(buffer->client, COMMAND_CREATE_BUFFER, &request, error);
    if (!reply)
        return error->status;
    buffer->number = reply->buffer;
    buffer->mapped_bytes = (size_t)reply->bytes;
    snprintf(buffer->daemon_device, sizeof buffer->daemon_device, "%s", reply->device);

    int descriptor = -1;
    if (tether_take(buffer->tether, reply->descriptor, &descriptor, error))
        return error->status;
    const recurd_status status = memory == RECURD_MEMORY_DEVICE
                                     ? map_on_device(buffer, descriptor, error)
                                     : map_on_host(buffer, descriptor, error);
    close(descriptor);
    return status;
}

/* If the daemon cannot be told, it frees the buffer when the tether closes. */
void buffer_destroy(recurd_buffer *buffer)
{
    if (buffer->arena)
        device_arena_destroy(buffer->arena);
    else if (buffer->data)
        munmap(buffer->data, buffer->mapped_bytes);
    struct error ignored;
    if (buffer->number != 0 && buffer->client->references > 0 && !tether_is_cut(buffer->tether))
        client_ask(buffer->client, COMMAND_FREE_BUFFER,
                   &(struct free_buffer_request){buffer->tether->token, buffer->number}, &ignored);
    tether_drop(buffer->tether);
    free(buffer);
}

recurd_status buffer_create(recurd_client *client, recurd_memory memory, size_t bytes,
                            recurd_buffer **buffer, struct error *error)
{
    if (memory != RECURD_MEMORY_HOST && memory != RECURD_MEMORY_DEVICE)
        return error_set(error, RECURD_INVALID,
                         "the memory is %d, but must be RECURD_MEMORY_HOST or RECURD_MEMORY_DEVICE",
                         (int)memory);
    if (bytes == 0 || bytes > INT64_MAX)
        return error_set(error, RECURD_INVALID, "a buffer cannot have %zu bytes", bytes);
    struct tether *tether = obtain_tether(client, error);
    if (!tether)
        return error->status;
    recurd_buffer *self = malloc(sizeof *self);
    if (!self)
        return error_set(error, RECURD_NO_MEMORY, "no memory for a buffer's handle");
    *self = (recurd_buffer){.client = client, .tether = tether, .bytes = bytes};
    self->tether->references++;

    if (obtain(self, memory, error)) {
        buffer_destroy(self);
        return error->status;
    }
    *buffer = self;
    return RECURD_OK;
}

recurd_status recurd_buffer_create(recurd_client *client, recurd_memory memory, size_t bytes,
                                   recurd_buffer **buffer)
{
    struct error error;
    *buffer = NULL;
    recurd_status status = client_enter(client);
    if (status)
        return status;
    status = buffer_create(client, memory, bytes, buffer, &error);
    if (*buffer) {
        client->references++;
        LIST_INSERT_HEAD(&client->buffers, *buffer, link);
    }
    return client_leave(client, status, &error);
}

void recurd_buffer_free(recurd_buffer *buffer)
{
    if (!buffer || client_enter(buffer->client))
        return;
    recurd_client *client = buffer->client;
    LIST_REMOVE(buffer, link);
    buffer_destroy(buffer);
    client->references--;
    client_leave(client, RECURD_OK, NULL);
}

void *recurd_buffer_data(const recurd_buffer *buffer)
{
    return buffer->data;
}

size_t recurd_buffer_bytes(const recurd_buffer *buffer)
{
    return buffer->bytes;
}

const char *recurd_buffer_device(const recurd_buffer *buffer)
{
    return buffer->device ? device_describe(buffer->device)->id : "cpu";
}

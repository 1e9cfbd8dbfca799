#include "clients/c/transfer/staging.h"

#include "protocol/base/size.h"

#include <stdlib.h>
#include <string.h>

enum {
    LEAST_BYTES = 64 << 10
};

static void destroy(struct client_extension *extension)
{
    struct staging *self = (struct staging *)extension;
    for (int i = 0; i < STAGING_LANES; i++) {
        device_stream_destroy(self->lanes[i].stream);
        device_free(self->device, DEVICE_MEMORY_LOCAL, self->lanes[i].scratch);
    }
    for (int i = 0; i < STAGING_MOST_PARTS; i++)
        device_event_destroy(self->events[i]);
    if (self->is_pinned)
        device_unpin(self->device, self->data);
    if (self->buffer)
        buffer_destroy(self->buffer);
    else
        device_free(self->device, DEVICE_MEMORY_PINNED, self->data);
    free(self);
}

void staging_discard(recurd_client *client)
{
    if (client->staging)
        destroy(client->staging);
    client->staging = NULL;
}

/* A host buffer's reply names the daemon's GPU, which mapping a device buffer would open here. */
static bool shares_the_gpu(recurd_client *client, const struct device *device)
{
    struct error ignored;
    recurd_buffer *probe = NULL;
    if (device_describe(device)->kind == DEVICE_CPU ||
        buffer_create(client, RECURD_MEMORY_HOST, 1, &probe, &ignored))
        return false;
    const bool is_same = strcmp(probe->daemon_device, device_describe(device)->uuid) == 0;
    buffer_destroy(probe);
    return is_same;
}

static recurd_status allocate(struct staging *self, recurd_client *client, struct error *error)
{
    const bool on_gpu = device_describe(self->device)->kind != DEVICE_CPU;
    if (address_path(&client->address)) {
        if (shares_the_gpu(client, self->device) &&
            !buffer_create(client, RECURD_MEMORY_DEVICE, self->bytes, &self->buffer, error)) {
            self->data = self->buffer->data;
            return RECURD_OK;
        }
        if (client_daemon_is_gone(
                buffer_create(client, RECURD_MEMORY_HOST, self->bytes, &self->buffer, error)))
            return error->status;
    }
    if (self->buffer) {
        self->data = self->buffer->data;
        if (on_gpu && device_pin(self->device, self->data, self->buffer->mapped_bytes, error))
            return error->status;
        self->is_pinned = on_gpu;
    } else if (device_alloc(self->device, DEVICE_MEMORY_PINNED, self->bytes, (void **)&self->data,
                            error)) {
        return error->status;
    }
    for (struct staging_lane *lane = self->lanes; on_gpu && lane < self->lanes + STAGING_LANES;
         lane++)
        if (lane->part_bytes > 0 && device_alloc(self->device, DEVICE_MEMORY_LOCAL,
                                                 lane->part_bytes, (void **)&lane->scratch, error))
            return error->status;
    return RECURD_OK;
}

static recurd_status create(recurd_client *client, struct staging_need need, struct error *error)
{
    struct staging *self = malloc(sizeof *self);
    if (!self)
        return error_set(error, RECURD_NO_MEMORY, "no memory for a transfer");
    size_t bytes = LEAST_BYTES;
    while (bytes < need.bytes)
        bytes *= 2;
    bytes = size_min(bytes, need.most_bytes);
    *self = (struct staging){.extension = {destroy}, .device = need.device, .bytes = bytes};
    client->staging = &self->extension;
    recurd_status status = RECURD_OK;
    for (int i = 0; i < STAGING_LANES && !status; i++) {
        self->lanes[i].part_bytes = size_min(bytes, need.part_bytes[i]);
        status = device_stream_create(self->device, &self->lanes[i].stream, error);
    }
    for (int i = 0; i < STAGING_MOST_PARTS && !status; i++)
        status = device_event_create(self->device, &self->events[i], error);
    return status ? status : allocate(self, client, error);
}

/* Where a shared buffer was refused, the next transfer asks again. */
static bool serves(const struct staging *self, const recurd_client *client,
                   struct staging_need need)
{
    for (int i = 0; i < STAGING_LANES; i++)
        if (self->lanes[i].part_bytes < size_min(need.bytes, need.part_bytes[i]))
            return false;
    return self->device == need.device && self->bytes >= need.bytes &&
           (self->buffer ? !tether_is_cut(self->buffer->tether) : !address_path(&client->address));
}

recurd_status staging_obtain(recurd_client *client, struct staging_need need,
                             struct staging **staging, struct error *error)
{
    if (!client->staging || !serves((struct staging *)client->staging, client, need)) {
        staging_discard(client);
        if (create(client, need, error)) {
            staging_discard(client);
            return error_wrap(error, "cannot make %s of staging memory",
                              size_text(need.bytes).text);
        }
    }
    *staging = (struct staging *)client->staging;
    return RECURD_OK;
}

#include "server/request/buffers.h"

#include "protocol/base/size.h"

#include <stdlib.h>
#include <unistd.h>

recurd_status buffers_init(struct buffers *buffers, uv_loop_t *loop, struct device *device,
                           struct cache *cache, size_t max_host_bytes, struct error *error)
{
    *buffers = (struct buffers){.device = device, .cache = cache, .max_host_bytes = max_host_bytes};
    if (transfer_init(&buffers->transfer, device, &cache->pool, error))
        return error->status;
    return worker_start(&buffers->worker, loop, error);
}

void buffers_destroy(struct buffers *buffers)
{
    worker_stop(&buffers->worker);
    transfer_destroy(&buffers->transfer);
}

static recurd_status take_room(struct buffers *buffers, const struct buffer_memory *memory,
                               struct error *error)
{
    if (memory->on_device)
        return cache_cede(buffers->cache, memory->bytes, error);
    const size_t left = buffers->max_host_bytes - buffers->host_bytes;
    if (memory->bytes > left)
        return error_set(error, RECURD_FULL,
                         "the buffer needs %s, but %s is left for host buffers; free one, or raise "
                         "--host-buffer-memory",
                         size_text(memory->bytes).text, size_text(left).text);
    buffers->host_bytes += memory->bytes;
    return RECURD_OK;
}

recurd_status buffers_reserve(struct buffers *buffers, bool on_device, size_t bytes,
                              struct buffer **buffer, struct error *error)
{
    const size_t unit =
        on_device ? buffers->cache->pool.block_bytes : (size_t)sysconf(_SC_PAGESIZE);
    struct buffer *self = malloc(sizeof *self);
    if (!self)
        return error_set(error, RECURD_NO_MEMORY, "no memory for a buffer");
    *self = (struct buffer){
        .buffers = buffers,
        .number = ++buffers->latest_number,
        .references = 1,
        .memory = {.on_device = on_device, .bytes = size_round_up(bytes, unit)},
    };
    if (take_room(buffers, &self->memory, error)) {
        free(self);
        return error->status;
    }
    buffers->count++;
    *buffer = self;
    return RECURD_OK;
}

static void release_memory(void *context)
{
    struct buffer *buffer = context;
    buffer_release(&buffer->memory, buffer->buffers->device);
}

void buffer_drop(struct buffer *buffer)
{
    if (!buffer || --buffer->references > 0)
        return;
    struct buffers *buffers = buffer->buffers;
    buffers->count--;
    if (buffer->memory.on_device)
        cache_regain(buffers->cache, buffer->memory.bytes);
    else
        buffers->host_bytes -= buffer->memory.bytes;
    buffer->freeing = (struct chore){release_memory, free, buffer};
    worker_queue(&buffers->worker, &buffer->freeing);
}

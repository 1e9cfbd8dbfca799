#include "clients/bench/harness/queue.h"

#include <assert.h>

enum {
    GPU_TIMEOUT_MS = 30 * 1000,
    CPU_TIMEOUT_MS = 3600 * 1000
};

recurd_status queue_open(struct queue *queue, struct device *device, struct error *error)
{
    queue->device = device;
    if (device_stream_create(device, &queue->stream, error))
        return error->status;
    return device_event_create(device, &queue->event, error);
}

void queue_close(struct queue *queue)
{
    device_stream_destroy(queue->stream);
    device_event_destroy(queue->event);
    for (int i = 0; i < QUEUE_MAX_ALLOCATIONS; i++)
        device_free(queue->device, DEVICE_MEMORY_LOCAL, queue->allocations[i]);
}

/* The entry that holds `memory`; for NULL, a free entry. */
static void **find_allocation(struct queue *queue, const void *memory)
{
    int i = 0;
    while (i < QUEUE_MAX_ALLOCATIONS && queue->allocations[i] != memory)
        i++;
    assert(i < QUEUE_MAX_ALLOCATIONS);
    return &queue->allocations[i];
}

void *queue_alloc(struct queue *queue, const void *from, size_t bytes)
{
    void **memory = find_allocation(queue, NULL);
    if (!queue->failure.status)
        device_alloc(queue->device, DEVICE_MEMORY_LOCAL, bytes, memory, &queue->failure);
    if (from)
        queue_copy(queue, *memory, from, bytes);
    else
        queue_fill(queue, *memory, 0, bytes);
    return *memory;
}

void queue_free(struct queue *queue, void *memory)
{
    *find_allocation(queue, memory) = NULL;
    device_free(queue->device, DEVICE_MEMORY_LOCAL, memory);
}

void queue_copy(struct queue *queue, void *to, const void *from, size_t bytes)
{
    if (!queue->failure.status)
        device_copy(queue->stream, to, from, bytes, &queue->failure);
}

void queue_fill(struct queue *queue, void *to, uint8_t byte, size_t bytes)
{
    if (!queue->failure.status)
        device_fill(queue->stream, to, byte, bytes, &queue->failure);
}

recurd_status queue_wait(struct queue *queue, struct error *error)
{
    const bool on_gpu = device_describe(queue->device)->kind == DEVICE_CUDA;
    if (device_event_record(queue->event, queue->stream, error) ||
        device_event_wait(queue->event, on_gpu ? GPU_TIMEOUT_MS : CPU_TIMEOUT_MS, error))
        return error->status;
    if (!queue->failure.status)
        return RECURD_OK;
    *error = queue->failure;
    queue->failure.status = RECURD_OK;
    return error->status;
}

recurd_status queue_record(struct queue *queue, queue_work_fn *work, void *context,
                           struct device_graph **graph, struct error *error)
{
    struct error consequence;
    if (device_graph_begin(queue->stream, error))
        return error->status;
    const recurd_status status = work(context, queue->stream, error);
    const recurd_status ended =
        device_graph_end(queue->stream, graph, status ? &consequence : error);
    return status ? status : ended;
}

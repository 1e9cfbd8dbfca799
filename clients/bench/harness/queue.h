/*
 * A stream on a device, with the memory that its work uses.
 *
 * Allocations, copies and fills return no status. As in CUDA, the first failure is kept, later
 * calls do nothing, and queue_wait() reports it. Closing the queue waits for its work and frees
 * its memory. One thread at a time may use it.
 */
#ifndef CLIENTS_BENCH_HARNESS_QUEUE_H
#define CLIENTS_BENCH_HARNESS_QUEUE_H

#include "kernels/device.h"

enum {
    QUEUE_MAX_ALLOCATIONS = 32
};

struct queue {
    struct device *device; /* borrowed */
    struct device_stream *stream;
    struct device_event *event;
    void *allocations[QUEUE_MAX_ALLOCATIONS];
    struct error failure;
};

/* A function that puts work into a stream without waiting for it. */
typedef recurd_status queue_work_fn(void *context, struct device_stream *stream,
                                    struct error *error);

/* `queue` starts as all zero. It may be closed like that, and must be after a failure. */
recurd_status queue_open(struct queue *queue, struct device *device, struct error *error);
void queue_close(struct queue *queue);

/* Device memory that will hold a copy of `from`, or zeros if that is NULL. NULL on failure. */
void *queue_alloc(struct queue *queue, const void *from, size_t bytes);

/* Frees an allocation before the queue is closed. No work may be using it. */
void queue_free(struct queue *queue, void *memory);

void queue_copy(struct queue *queue, void *to, const void *from, size_t bytes);
void queue_fill(struct queue *queue, void *to, uint8_t byte, size_t bytes);

/* Waits for the work, and reports and clears a kept failure. RECURD_TIMEOUT if the device hangs. */
recurd_status queue_wait(struct queue *queue, struct error *error);

/* Records what `work` queues. The caller destroys `*graph`, after a failure too. */
recurd_status queue_record(struct queue *queue, queue_work_fn *work, void *context,
                           struct device_graph **graph, struct error *error);

#endif

/*
 * A device that holds states and runs kernels: a CUDA GPU, or its CPU twin.
 *
 * Work goes into a stream, runs in order and asynchronously, and is awaited through an event. A
 * function that queues work returns without waiting for it, and what its pointers refer to must
 * stay valid until the work is done. One thread at a time may use a stream or an event; any thread
 * may use the device. Whatever a device made is destroyed before the device is closed.
 */
#ifndef KERNELS_DEVICE_H
#define KERNELS_DEVICE_H

#include "protocol/error.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct device;
struct device_arena;
struct device_stream;
struct device_event;
struct device_graph;

enum device_kind {
    DEVICE_CPU,
    DEVICE_CUDA
};

struct device_info {
    enum device_kind kind;
    char id[16];              /* "cpu" or "cuda:N" */
    char name[128];           /* "NVIDIA H200", "2 threads, AVX2" */
    char fallback_cause[160]; /* why "auto" did not get a GPU; otherwise empty */
    int processors;           /* threads, or multiprocessors */
    int compute_capability;   /* 90 for 9.0; 0 on the CPU */
    size_t free_bytes;        /* when the device was opened */
    size_t block_bytes;       /* an arena's sizes and offsets are multiples of this */
};

/* `spec` is "auto", "cpu", "cuda" or "cuda:N". Only "auto" falls back to the CPU. */
recurd_status device_open(const char *spec, struct device **device, struct error *error);
void device_close(struct device *device);
const struct device_info *device_describe(const struct device *device);

/* Memory. These calls may wait for the device, so they belong off a latency-critical thread. */

enum device_memory {
    DEVICE_MEMORY_LOCAL, /* what kernels read and write */
    DEVICE_MEMORY_PINNED /* host memory that copies asynchronously, and that kernels can reach too
                          */
};

/* The memory is aligned to 256 bytes and not cleared. */
recurd_status device_alloc(struct device *device, enum device_memory where, size_t bytes,
                           void **memory, struct error *error);
void device_free(struct device *device, enum device_memory where, void *memory);

/*
 * An arena is a fixed range of device addresses that is backed from its start, as far as needed, by
 * blocks that another process can map. Growing it moves nothing and may overlap running kernels.
 */
recurd_status device_arena_create(struct device *device, size_t reserved_bytes,
                                  struct device_arena **arena, struct error *error);
recurd_status device_arena_grow(struct device_arena *arena, size_t backed_bytes,
                                struct error *error);
void *device_arena_base(const struct device_arena *arena);
void device_arena_destroy(struct device_arena *arena);

/* Streams. Destroying one waits for its work. */

recurd_status device_stream_create(struct device *device, struct device_stream **stream,
                                   struct error *error);
void device_stream_destroy(struct device_stream *stream);

/* Either side may be local or pinned memory. Other host memory works, but the call may then wait.
 */
recurd_status device_copy(struct device_stream *stream, void *to, const void *from, size_t bytes,
                          struct error *error);
recurd_status device_fill(struct device_stream *stream, void *to, uint8_t byte, size_t bytes,
                          struct error *error);

/* Events. One can be recorded again once it is done. */

recurd_status device_event_create(struct device *device, struct device_event **event,
                                  struct error *error);
void device_event_destroy(struct device_event *event);
recurd_status device_event_record(struct device_event *event, struct device_stream *stream,
                                  struct error *error);

/* Never waits. Fails if the work before the event did. */
recurd_status device_event_poll(struct device_event *event, bool *done, struct error *error);

/* RECURD_TIMEOUT if the work is still running after `timeout_ms`. */
recurd_status device_event_wait(struct device_event *event, int timeout_ms, struct error *error);

/* Device time between two events that are done. */
recurd_status device_event_elapsed(struct device_event *start, struct device_event *end,
                                   double *elapsed_us, struct error *error);

/* Graphs. Copies, fills and advances queued between begin and end are recorded instead of run. */

recurd_status device_graph_begin(struct device_stream *stream, struct error *error);
recurd_status device_graph_end(struct device_stream *stream, struct device_graph **graph,
                               struct error *error);
recurd_status device_graph_launch(struct device_graph *graph, struct device_stream *stream,
                                  struct error *error);
void device_graph_destroy(struct device_graph *graph);

#endif

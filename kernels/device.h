/*
 * A device that holds states and runs kernels: a CUDA GPU, or its CPU twin.
 *
 * Work goes into a stream, runs in order and asynchronously, and is awaited through an event. A
 * function that queues work returns without waiting for it, and what its pointers refer to must
 * stay valid until the work is done. One thread at a time may use a stream or an event; any thread
 * may use the device. Whatever a device made is destroyed before the device is closed.
 *
 * A GPU is used through its primary context, which other CUDA code in the process shares, and
 * every call leaves the thread's current GPU as it found it.
 */
#ifndef KERNELS_DEVICE_H
#define KERNELS_DEVICE_H

#include "protocol/base/error.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct device;
struct device_arena;
struct device_event;
struct device_graph;

struct device_stream {
    struct device *device;
    void *native; /* a cudaStream_t, or its twin on the CPU */
};

enum device_kind {
    DEVICE_CPU,
    DEVICE_CUDA
};

struct device_info {
    enum device_kind kind;
    char id[16];              /* "cpu" or "cuda:N" */
    char uuid[48];            /* "cpu" or "GPU-...": unlike `id`, the same in every process */
    char name[128];           /* "NVIDIA H200", "2 threads, AVX2" */
    char fallback_cause[160]; /* why "auto" did not get a GPU; otherwise empty */
    int processors;           /* threads, or multiprocessors */
    int compute_capability;   /* 90 for 9.0; 0 on the CPU */
    size_t free_bytes;        /* when the device was opened */
    size_t block_bytes;       /* an arena's sizes and offsets are multiples of this */
    bool mps;                 /* this process shares the GPU through NVIDIA MPS, not by turns */
};

/*
 * `spec` is "auto", "cpu", "cuda", "cuda:N" or a UUID. "auto" takes the CPU only if there is no
 * GPU, or the build has no CUDA: a GPU that cannot be opened is an error.
 */
recurd_status device_open(const char *spec, struct device **device, struct error *error);
/* Refuses a misspelt `spec`, without looking for the device. */
recurd_status device_check_spec(const char *spec, struct error *error);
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

/* Makes whole pages that the caller has mapped count as pinned memory, at the same addresses. */
recurd_status device_pin(struct device *device, void *memory, size_t bytes, struct error *error);
void device_unpin(struct device *device, void *memory);

struct device_place {
    bool reachable; /* by this device's kernels */
    char name[24];  /* "host memory", "pinned host memory", "managed memory" or "cuda:N" */
};

/* Never waits, and is allowed while a stream records. The CPU takes any address for its own. */
struct device_place device_locate(const struct device *device, const void *address);

/*
 * An arena is a fixed range of device addresses that is backed from its start, as far as needed, by
 * blocks that another process can map. Growing it moves nothing and may overlap running kernels.
 * One thread at a time may grow, export or import it.
 */
recurd_status device_arena_create(struct device *device, size_t reserved_bytes,
                                  struct device_arena **arena, struct error *error);
recurd_status device_arena_grow(struct device_arena *arena, size_t backed_bytes,
                                struct error *error);
void *device_arena_base(const struct device_arena *arena);
size_t device_arena_backed_bytes(const struct device_arena *arena);
void device_arena_destroy(struct device_arena *arena);

/* A block's memory lives while any process maps it or holds its descriptor, and cannot shrink. */
struct device_block {
    int descriptor;
    size_t offset;
    size_t bytes;
};

/*
 * Describes the block at `offset`, which is 0 or the end of a block exported earlier, and less than
 * the backed bytes. The caller closes the descriptor.
 */
recurd_status device_arena_export(struct device_arena *arena, size_t offset,
                                  struct device_block *block, struct error *error);

/*
 * Backs an arena with the next block of another, on the device with the same UUID. The descriptor
 * stays the caller's, and may be closed at once. An arena that imports neither grows nor exports.
 */
recurd_status device_arena_import(struct device_arena *arena, const struct device_block *block,
                                  struct error *error);

/* Streams. Destroying one waits for its work. */

recurd_status device_stream_create(struct device *device, struct device_stream **stream,
                                   struct error *error);
void device_stream_destroy(struct device_stream *stream);

/*
 * Fills in a stream that queues on someone else's. Nothing is allocated, and it is never destroyed.
 * On a GPU, NULL is the legacy default stream. On the CPU, NULL runs each piece of work inside the
 * call that queues it, from any number of threads; any other handle is a created stream's `native`.
 */
recurd_status device_stream_borrow(struct device *device, void *native,
                                   struct device_stream *stream, struct error *error);

/* Whether its work goes into a graph, whoever began that. */
bool device_stream_is_recording(const struct device_stream *stream);

/* Either side may be local or pinned memory. Other host memory works, but the call may then wait.
 */
recurd_status device_copy(struct device_stream *stream, void *to, const void *from, size_t bytes,
                          struct error *error);
recurd_status device_fill(struct device_stream *stream, void *to, uint8_t byte, size_t bytes,
                          struct error *error);

/*
 * Flags order streams of different processes. A flag is a word of pinned memory, which a host may
 * also read and write, atomically. Whoever sees a stream's write also sees the work before it.
 */
recurd_status device_flag_write(struct device_stream *stream, uint32_t *flag, uint32_t value,
                                struct error *error);

/*
 * Holds the stream until (int32_t)(*flag - value) >= 0. There is no time-out: if the writer dies,
 * a host must write the flag in its place. On the CPU's NULL stream it is the call that waits.
 */
recurd_status device_flag_wait(struct device_stream *stream, const uint32_t *flag, uint32_t value,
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

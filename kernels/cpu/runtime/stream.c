/*
 * A stream is a queue of jobs, and a graph is a list of jobs kept for queueing again.
 * Queueing fails only for want of memory; a job itself cannot fail.
 */
#include "kernels/cpu/cpu.h"

#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

enum {
    PIECE_BYTES = 256 << 10, /* of a copy or fill, for one thread at a time */
    BYTES_PER_NS = 10,
    SIGNATURE = 0x72637073,
    LOWEST_ADDRESS = 4096
};

struct node {
    STAILQ_ENTRY(node) link;
    max_align_t job[];
};

struct cpu_graph {
    struct device_graph base;
    STAILQ_HEAD(, node) nodes;
};

/* What a stream's native handle points to. */
struct cpu_stream {
    uint32_t signature;
    struct workers_queue *queue;
    struct cpu_graph *recording;
};

static struct workers *workers_of(const struct device_stream *stream)
{
    return ((const struct cpu_device *)stream->device)->workers;
}

recurd_status cpu_stream_create(struct device_stream *stream, struct error *error)
{
    struct workers_queue *queue;
    if (workers_queue_create(workers_of(stream), &queue, error))
        return error->status;
    struct cpu_stream *self = malloc(sizeof *self);
    if (!self) {
        workers_queue_destroy(queue);
        return error_set(error, RECURD_NO_MEMORY, "no memory for a stream");
    }
    *self = (struct cpu_stream){.signature = SIGNATURE, .queue = queue};
    stream->native = self;
    return RECURD_OK;
}

void cpu_stream_destroy(struct device_stream *stream)
{
    struct cpu_stream *self = stream->native;
    workers_queue_destroy(self->queue);
    if (self->recording)
        cpu_graph_destroy(&self->recording->base);
    free(self);
}

/* The likely mistake is a CUDA stream, which is a small number or points to something else. */
recurd_status cpu_stream_check(const struct device_stream *stream, struct error *error)
{
    const struct cpu_stream *self = stream->native;
    if (self && ((uintptr_t)self < LOWEST_ADDRESS || self->signature != SIGNATURE))
        return error_set(error, RECURD_INVALID,
                         "the device is the CPU, so the stream must be NULL");
    return RECURD_OK;
}

bool cpu_stream_is_recording(const struct device_stream *stream)
{
    const struct cpu_stream *self = stream->native;
    return self && self->recording;
}

recurd_status cpu_stream_submit(struct device_stream *stream, const struct job *job,
                                struct error *error)
{
    struct cpu_stream *self = stream->native;
    if (!self)
        return workers_run(workers_of(stream), job, error);
    if (!self->recording)
        return workers_submit(self->queue, job, error);
    struct node *node = malloc(sizeof *node + job->bytes);
    if (!node)
        return error_set(error, RECURD_NO_MEMORY, "no memory to extend a graph");
    memcpy(node->job, job, job->bytes);
    STAILQ_INSERT_TAIL(&self->recording->nodes, node, link);
    return RECURD_OK;
}

struct write_job {
    struct job job;
    char *to;
    const char *from; /* NULL fills with `byte` */
    uint8_t byte;
    size_t bytes;
};

static void write_piece(const struct job *job, int64_t item, void *scratch)
{
    (void)scratch;
    const struct write_job *write = (const struct write_job *)job;
    const size_t offset = (size_t)item * PIECE_BYTES;
    const size_t bytes = write->bytes - offset < PIECE_BYTES ? write->bytes - offset : PIECE_BYTES;
    if (write->from)
        memcpy(write->to + offset, write->from + offset, bytes);
    else
        memset(write->to + offset, write->byte, bytes);
}

static recurd_status submit_write(struct device_stream *stream, struct write_job write,
                                  struct error *error)
{
    write.job = (struct job){
        .run = write_piece,
        .bytes = sizeof write,
        .items = (int64_t)((write.bytes + PIECE_BYTES - 1) / PIECE_BYTES),
        .cost_ns = (int64_t)(write.bytes / BYTES_PER_NS),
    };
    return cpu_stream_submit(stream, &write.job, error);
}

recurd_status cpu_copy(struct device_stream *stream, void *to, const void *from, size_t bytes,
                       struct error *error)
{
    return submit_write(stream, (struct write_job){.to = to, .from = from, .bytes = bytes}, error);
}

recurd_status cpu_fill(struct device_stream *stream, void *to, uint8_t byte, size_t bytes,
                       struct error *error)
{
    return submit_write(stream, (struct write_job){.to = to, .byte = byte, .bytes = bytes}, error);
}

recurd_status cpu_graph_begin(struct device_stream *stream, struct error *error)
{
    struct cpu_stream *self = stream->native;
    if (!self)
        return error_set(error, RECURD_INVALID, "the NULL stream cannot record a graph");
    if (self->recording)
        return error_set(error, RECURD_INVALID, "the stream is already recording a graph");
    self->recording = malloc(sizeof *self->recording);
    if (!self->recording)
        return error_set(error, RECURD_NO_MEMORY, "no memory for a graph");
    self->recording->base.device = stream->device;
    STAILQ_INIT(&self->recording->nodes);
    return RECURD_OK;
}

recurd_status cpu_graph_end(struct device_stream *stream, struct device_graph **graph,
                            struct error *error)
{
    struct cpu_stream *self = stream->native;
    if (!cpu_stream_is_recording(stream))
        return error_set(error, RECURD_INVALID, "the stream is not recording a graph");
    *graph = &self->recording->base;
    self->recording = NULL;
    return RECURD_OK;
}

recurd_status cpu_graph_launch(struct device_graph *graph, struct device_stream *stream,
                               struct error *error)
{
    const struct node *node;
    STAILQ_FOREACH (node, &((struct cpu_graph *)graph)->nodes, link) {
        if (cpu_stream_submit(stream, (const struct job *)node->job, error))
            return error->status;
    }
    return RECURD_OK;
}

void cpu_graph_destroy(struct device_graph *graph)
{
    struct node *node = STAILQ_FIRST(&((struct cpu_graph *)graph)->nodes);
    while (node) {
        struct node *next = STAILQ_NEXT(node, link);
        free(node);
        node = next;
    }
    free(graph);
}

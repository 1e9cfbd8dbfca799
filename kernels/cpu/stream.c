/* A stream is a queue of jobs, and a graph is a list of jobs kept for queueing again. */
#include "kernels/cpu/cpu.h"

#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

enum {
    PIECE_BYTES = 256 << 10, /* of a copy or fill, for one thread at a time */
    BYTES_PER_NS = 10
};

struct node {
    STAILQ_ENTRY(node) link;
    max_align_t job[];
};

struct cpu_graph {
    struct device_graph base;
    STAILQ_HEAD(, node) nodes;
};

struct cpu_stream {
    struct device_stream base;
    struct workers_queue *queue;
    struct cpu_graph *recording;
};

recurd_status cpu_stream_create(struct device *device, struct device_stream **stream,
                                struct error *error)
{
    struct workers_queue *queue;
    if (workers_queue_create(((struct cpu_device *)device)->workers, &queue, error))
        return error->status;
    struct cpu_stream *self = malloc(sizeof *self);
    if (!self) {
        workers_queue_destroy(queue);
        return error_set(error, RECURD_NO_MEMORY, "no memory for a stream");
    }
    *self = (struct cpu_stream){.base.device = device, .queue = queue};
    *stream = &self->base;
    return RECURD_OK;
}

void cpu_stream_destroy(struct device_stream *stream)
{
    struct cpu_stream *self = (struct cpu_stream *)stream;
    workers_queue_destroy(self->queue);
    if (self->recording)
        cpu_graph_destroy(&self->recording->base);
    free(self);
}

bool cpu_stream_is_recording(const struct device_stream *stream)
{
    return ((const struct cpu_stream *)stream)->recording != NULL;
}

recurd_status cpu_stream_submit(struct device_stream *stream, const struct job *job,
                                struct error *error)
{
    struct cpu_stream *self = (struct cpu_stream *)stream;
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
    struct cpu_stream *self = (struct cpu_stream *)stream;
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
    struct cpu_stream *self = (struct cpu_stream *)stream;
    if (!self->recording)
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

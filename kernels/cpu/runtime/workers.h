/*
 * The threads that run the CPU's streams.
 *
 * A job is a number of independent items. A queue runs its jobs in order, each on as many workers
 * as it is worth, and queues share the workers. One thread at a time may submit to a queue.
 */
#ifndef KERNELS_CPU_RUNTIME_WORKERS_H
#define KERNELS_CPU_RUNTIME_WORKERS_H

#include "protocol/base/error.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct workers;
struct workers_queue;

/* The first member of a struct that goes on with the job's arguments, and is copied with them. */
struct job {
    /* `scratch` is the running thread's own, aligned to a cache line. Denormals count as zero. */
    void (*run)(const struct job *job, int64_t item, void *scratch);
    /* May be NULL. The job does not start while this is true; other queues go on meanwhile. */
    bool (*is_held)(const struct job *job);
    size_t bytes;    /* of the whole struct */
    int64_t items;   /* at least 1 */
    int64_t cost_ns; /* roughly, on one thread; it decides who runs the job, never the result */
};

recurd_status workers_start(int threads, size_t scratch_bytes, struct workers **workers,
                            struct error *error);

/* Runs a job and waits for it. Any number of threads may do so at once. */
recurd_status workers_run(struct workers *workers, const struct job *job, struct error *error);

/* Every queue must be destroyed first. */
void workers_stop(struct workers *workers);

recurd_status workers_queue_create(struct workers *workers, struct workers_queue **queue,
                                   struct error *error);

/* Waits for the queue's jobs. */
void workers_queue_destroy(struct workers_queue *queue);

/* Never waits for a worker. If the queue is empty, a job cheaper than a hand-off runs at once. */
recurd_status workers_submit(struct workers_queue *queue, const struct job *job,
                             struct error *error);

#endif

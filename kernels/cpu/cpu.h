/* The entries of the CPU's `struct backend`, and what they share. */
#ifndef KERNELS_CPU_CPU_H
#define KERNELS_CPU_CPU_H

#include "kernels/backend_table.h"
#include "kernels/cpu/runtime/workers.h"

struct cpu_device {
    struct device base;
    struct workers *workers;
    const struct sweeper *sweeper;
};

BACKEND_ENTRIES(BACKEND_PROTOTYPE, cpu)
BACKEND_PROTOTYPE(cpu, stream_check)

/* Queues a copy of the job, or adds one to the graph that the stream is recording. */
recurd_status cpu_stream_submit(struct device_stream *stream, const struct job *job,
                                struct error *error);

/* Stores the convolution's window and the spare bytes, behind an advance. */
recurd_status cpu_keep_leftovers(struct device_stream *stream, const struct advance *advance,
                                 struct error *error);

#endif

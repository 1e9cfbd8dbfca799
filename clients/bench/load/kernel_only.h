/* A request's kernel alone: the same advance, run in this process on inputs already on the device.
 */
#ifndef CLIENTS_BENCH_LOAD_KERNEL_ONLY_H
#define CLIENTS_BENCH_LOAD_KERNEL_ONLY_H

#include "kernels/advance.h"

struct kernel_only {
    struct device *device;
    struct device_stream *stream;
    struct device_event *start;
    struct device_event *end;
    struct advance advance;
    struct advance_plan plan;
    void *workspace;
    void *memory[OP_INPUT_COUNT + 4];
    int memory_count;
};

/* `advance` is over host memory, without states. `kernel_only` starts as all zero, and always needs
 * closing. */
recurd_status kernel_only_open(struct kernel_only *kernel_only, const char *device,
                               const struct advance *advance, struct error *error);
void kernel_only_close(struct kernel_only *kernel_only);

/* The time on the device. */
recurd_status kernel_only_run(struct kernel_only *kernel_only, double *elapsed_us,
                              struct error *error);

#endif

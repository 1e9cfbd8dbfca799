/* Device time of queued work. */
#ifndef CLIENTS_BENCH_KERNELS_TIMING_H
#define CLIENTS_BENCH_KERNELS_TIMING_H

#include "clients/bench/kernels/workbench.h"

enum {
    TIMING_MAX_SAMPLES = 1000
};

struct timed_work {
    recurd_status (*queue)(void *context, struct device_stream *stream, struct error *error);
    void *context;
};

/*
 * The median time of one run. A sample is a burst of about a millisecond, and all of them are
 * queued at once behind a warm-up, so that the device never waits for the host.
 */
recurd_status timing_measure(struct workbench *bench, struct timed_work work, double *median_us,
                             struct error *error);

/* Bytes read plus bytes written by a large copy within the device. */
recurd_status timing_copy_rate(struct workbench *bench, double *gb_per_s, struct error *error);

/* Sorts the values. */
double timing_median(double *values, int count);

#endif

/*
 * Three ways to time: a few samples by the host's clock, for a median; a histogram of many, for
 * percentiles; and queued work by the device's clock. Only the last can fail, if the device does.
 */
#ifndef CLIENTS_BENCH_HARNESS_TIMING_H
#define CLIENTS_BENCH_HARNESS_TIMING_H

#include "clients/bench/harness/queue.h"

#include <hdr/hdr_histogram.h>
#include <jansson.h>

enum {
    TIMING_MAX_SAMPLES = 4096
};

/* It starts as all zero. */
struct samples {
    int32_t count;
    int64_t started_ns;
    double us[TIMING_MAX_SAMPLES];
};

/* A sample is the time from one call to the other. The median of none is 0. */
void samples_start(struct samples *samples);
void samples_stop(struct samples *samples);
double samples_median_us(struct samples *samples);

/* Sorts the values. */
double timing_median(double *values, int count);

/* A histogram of nanoseconds, exact to three digits. Free it with hdr_close(). */
struct hdr_histogram *histogram_create(void);
double histogram_us(const struct hdr_histogram *histogram, double percentile);

/* {"p50": microseconds, "p90": ..., "p99": ..., "p99.9": ..., "max": ...}, or null if empty. */
json_t *histogram_json(const struct hdr_histogram *histogram);

struct timed_work {
    struct queue *queue;
    queue_work_fn *run;
    void *context;
};

/* The device time of one run. */
recurd_status timing_run_once(struct timed_work work, double *elapsed_us, struct error *error);

/*
 * The median device time of one run. A sample is a burst of about a millisecond, and all samples
 * are queued at once behind a warm-up, so that the device never waits for the host. With `samples`
 * at 0 there are 15, or fewer if the work is slow.
 */
recurd_status timing_run_median(struct timed_work work, int samples, double *median_us,
                                struct error *error);

#endif

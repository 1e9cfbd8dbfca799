#include "clients/bench/harness/timing.h"

#include "clients/bench/harness/program.h"
#include "protocol/base/clock.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>

enum {
    BURST_US = 1000,
    MAX_BURST = 100,
    WARM_UP_US = 5000,
    BUDGET_US = 500 * 1000,
    USUAL_SAMPLES = 15,
    FEWEST_SAMPLES = 3
};

void samples_start(struct samples *samples)
{
    samples->started_ns = clock_now_ns();
}

void samples_stop(struct samples *samples)
{
    assert(samples->count < TIMING_MAX_SAMPLES);
    samples->us[samples->count++] = (double)(clock_now_ns() - samples->started_ns) / 1e3;
}

double samples_median_us(struct samples *samples)
{
    return samples->count ? timing_median(samples->us, samples->count) : 0;
}

static int by_value(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

double timing_median(double *values, int count)
{
    qsort(values, count, sizeof *values, by_value);
    return (values[(count - 1) / 2] + values[count / 2]) / 2;
}

struct hdr_histogram *histogram_create(void)
{
    const int64_t hour_ns = INT64_C(3600) * 1000000000;
    struct hdr_histogram *histogram = NULL;
    hdr_init(1, hour_ns, 3, &histogram);
    assert(histogram);
    return histogram;
}

double histogram_us(const struct hdr_histogram *histogram, double percentile)
{
    return (double)hdr_value_at_percentile(histogram, percentile) / 1e3;
}

json_t *histogram_json(const struct hdr_histogram *histogram)
{
    if (histogram->total_count == 0)
        return json_null();
    return json_pack("{sf sf sf sf sf}", "p50", histogram_us(histogram, 50), "p90",
                     histogram_us(histogram, 90), "p99", histogram_us(histogram, 99), "p99.9",
                     histogram_us(histogram, 99.9), "max", histogram_us(histogram, 100));
}

/* Queues the warm-up and the bursts with an event after each, and times from event to event. */
static recurd_status run_bursts(struct timed_work work, int warm_up_runs, int samples, int burst,
                                double *median_us, struct error *error)
{
    struct device_stream *stream = work.queue->stream;
    struct device_event **marks = program_alloc(samples + 1, sizeof(struct device_event *));
    double *elapsed_us = program_alloc(samples, sizeof *elapsed_us);
    bool failed = false;
    for (int i = 0; i <= samples && !failed; i++)
        failed = device_event_create(work.queue->device, &marks[i], error);
    for (int i = 0; i <= samples && !failed; i++) {
        for (int run = 0; run < (i == 0 ? warm_up_runs : burst) && !failed; run++)
            failed = work.run(work.context, stream, error);
        failed = failed || device_event_record(marks[i], stream, error);
    }
    failed = failed || queue_wait(work.queue, error);
    for (int i = 0; i < samples && !failed; i++)
        failed = device_event_elapsed(marks[i], marks[i + 1], &elapsed_us[i], error);
    *median_us = timing_median(elapsed_us, samples) / burst;

    for (int i = 0; i <= samples; i++)
        device_event_destroy(marks[i]);
    free(marks);
    free(elapsed_us);
    return failed ? error->status : RECURD_OK;
}

recurd_status timing_run_once(struct timed_work work, double *elapsed_us, struct error *error)
{
    return run_bursts(work, 0, 1, 1, elapsed_us, error);
}

static int clamp(double value, int least, int most)
{
    return (int)fmin(fmax(value, least), most);
}

recurd_status timing_run_median(struct timed_work work, int samples, double *median_us,
                                struct error *error)
{
    double rough_us;
    if (run_bursts(work, 1, 1, 1, &rough_us, error))
        return error->status;
    if (samples == 0)
        samples = clamp(BUDGET_US / rough_us, FEWEST_SAMPLES, USUAL_SAMPLES);
    return run_bursts(work, clamp(WARM_UP_US / rough_us, 0, MAX_BURST), samples,
                      clamp(BURST_US / rough_us, 1, MAX_BURST), median_us, error);
}

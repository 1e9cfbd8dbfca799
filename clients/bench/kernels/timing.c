#include "clients/bench/kernels/timing.h"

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

struct schedule {
    int warm_up_runs;
    int samples;
    int burst;
};

static int by_value(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

double timing_median(double *values, int count)
{
    qsort(values, count, sizeof *values, by_value);
    return (values[(count - 1) / 2] + values[count / 2]) / 2;
}

static recurd_status take_samples(struct workbench *bench, struct timed_work work,
                                  struct schedule schedule, struct device_event **marks,
                                  double *median_us, struct error *error)
{
    for (int mark = 0; mark <= schedule.samples; mark++) {
        for (int run = 0; run < (mark == 0 ? schedule.warm_up_runs : schedule.burst); run++)
            if (work.queue(work.context, bench->stream, error) != RECURD_OK)
                return error->status;
        if (device_event_record(marks[mark], bench->stream, error) != RECURD_OK)
            return error->status;
    }
    if (workbench_wait(bench, error) != RECURD_OK)
        return error->status;

    double elapsed_us[TIMING_MAX_SAMPLES];
    for (int i = 0; i < schedule.samples; i++)
        if (device_event_elapsed(marks[i], marks[i + 1], &elapsed_us[i], error) != RECURD_OK)
            return error->status;
    *median_us = timing_median(elapsed_us, schedule.samples) / schedule.burst;
    return RECURD_OK;
}

static recurd_status run_schedule(struct workbench *bench, struct timed_work work,
                                  struct schedule schedule, double *median_us, struct error *error)
{
    struct device_event *marks[TIMING_MAX_SAMPLES + 1];
    int created = 0;
    while (created <= schedule.samples &&
           device_event_create(bench->device, &marks[created], error) == RECURD_OK)
        created++;
    const recurd_status status = created > schedule.samples
                                     ? take_samples(bench, work, schedule, marks, median_us, error)
                                     : error->status;
    while (created > 0)
        device_event_destroy(marks[--created]);
    return status;
}

static int clamp(double value, int least, int most)
{
    return (int)fmin(fmax(value, least), most);
}

recurd_status timing_measure(struct workbench *bench, struct timed_work work, double *median_us,
                             struct error *error)
{
    double rough_us = 0;
    if (run_schedule(bench, work, (struct schedule){1, 1, 1}, &rough_us, error) != RECURD_OK)
        return error->status;
    struct schedule schedule = {.warm_up_runs = clamp(WARM_UP_US / rough_us, 0, MAX_BURST),
                                .samples = bench->settings->samples,
                                .burst = clamp(BURST_US / rough_us, 1, MAX_BURST)};
    if (schedule.samples == 0)
        schedule.samples = clamp(BUDGET_US / rough_us, FEWEST_SAMPLES, USUAL_SAMPLES);
    return run_schedule(bench, work, schedule, median_us, error);
}

struct copy {
    char *memory;
    size_t bytes;
};

static recurd_status queue_copy(void *context, struct device_stream *stream, struct error *error)
{
    const struct copy *copy = context;
    return device_copy(stream, copy->memory + copy->bytes, copy->memory, copy->bytes, error);
}

/* Not in a graph, where the driver may give the copy to a slower engine. */
recurd_status timing_copy_rate(struct workbench *bench, double *gb_per_s, struct error *error)
{
    const bool on_gpu = device_describe(bench->device)->kind == DEVICE_CUDA;
    const size_t bytes = (size_t)(on_gpu ? 2048 : 256) << 20;
    void *memory = NULL;
    if (device_alloc(bench->device, DEVICE_MEMORY_LOCAL, 2 * bytes, &memory, error) != RECURD_OK)
        return error->status;

    struct copy copy = {memory, bytes};
    double median_us = 0;
    recurd_status status = device_fill(bench->stream, memory, 0x5a, 2 * bytes, error);
    if (status == RECURD_OK)
        status = timing_measure(bench, (struct timed_work){queue_copy, &copy}, &median_us, error);
    if (status == RECURD_OK)
        *gb_per_s = 2e-3 * (double)bytes / median_us;
    device_free(bench->device, DEVICE_MEMORY_LOCAL, memory);
    return status;
}

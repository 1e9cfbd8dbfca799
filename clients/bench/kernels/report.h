/* The results on standard output: tables that grow row by row, or one JSON object at the end. */
#ifndef CLIENTS_BENCH_KERNELS_REPORT_H
#define CLIENTS_BENCH_KERNELS_REPORT_H

#include "clients/bench/kernels/measure.h"

#include <jansson.h>

/* A peer's time over ours, on the rows that have both. */
struct speedups {
    double log_sum;
    double least;
    int count;
};

struct report {
    const struct kernel_settings *settings;
    double copy_gb_per_s;
    json_t *json; /* NULL for tables */
    enum {
        TABLE_NONE,
        TABLE_PREFILL,
        TABLE_DECODE
    } table;
    struct speedups peers[CASE_MAX_PEERS];
};

/* `copy_gb_per_s` is 0 if there is no decode or floor to hold against it. */
void report_begin(struct report *report, const struct kernel_settings *settings,
                  const struct device_info *device, double copy_gb_per_s);
void report_case(struct report *report, const struct bench_case *measured,
                 const struct measurement *measurement);
void report_failure(struct report *report, const struct bench_case *failed, const char *cause);
void report_end(struct report *report);

/* The cases alone, as JSON. */
void report_list(const struct case_list *list);

#endif

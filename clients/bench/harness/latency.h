/* Durations, and their percentiles to three digits. */
#ifndef CLIENTS_BENCH_HARNESS_LATENCY_H
#define CLIENTS_BENCH_HARNESS_LATENCY_H

#include "protocol/base/error.h"

#include <hdr/hdr_histogram.h>
#include <jansson.h>

/* A histogram of nanoseconds. */
recurd_status latency_create(struct hdr_histogram **histogram, struct error *error);
void latency_destroy(struct hdr_histogram *histogram);

double latency_us(const struct hdr_histogram *histogram, double percentile);

/* {"p50": microseconds, "p90": ..., "p99": ..., "p99.9": ..., "max": ...} */
json_t *latency_json(const struct hdr_histogram *histogram);

/* These end a line of a table. */
void latency_print_headings(void);
void latency_print(const json_t *percentiles);

#endif

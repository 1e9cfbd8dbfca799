/*
 * Measures one case: loads it, records its layers in a graph, checks one replay against float64,
 * and times further replays. It fails if the case does not fit, if a forced kernel cannot take it,
 * or if the device fails.
 */
#ifndef CLIENTS_BENCH_KERNELS_MEASURE_H
#define CLIENTS_BENCH_KERNELS_MEASURE_H

#include "clients/bench/kernels/tensors.h"

#include <jansson.h>

/* Adds "kernel", "time_us" of one layer, "gb_per_s", and perhaps "check" and "profile" to `row`. */
recurd_status measure_case(struct tensors *tensors, const struct bench_case *measured, json_t *row,
                           struct error *error);

/* The bytes read plus the bytes written by a large copy within the device. */
recurd_status measure_copy_rate(struct tensors *tensors, double *gb_per_s, struct error *error);

#endif

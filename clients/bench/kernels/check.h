/* The error of a case against float64, on a sample of its value heads. */
#ifndef CLIENTS_BENCH_KERNELS_CHECK_H
#define CLIENTS_BENCH_KERNELS_CHECK_H

#include "clients/bench/kernels/workbench.h"

struct check {
    int32_t heads[OP_MAX_HEADS]; /* heads that never forget take turns with heads that do */
    int32_t head_count;
    double output_error;
    double state_error;
    bool within_bounds;
};

/*
 * Checks a layer that has run exactly once since the case was loaded. With a dump folder, it also
 * writes each input, as CASE.q and so on, and CASE.initial_state, and float64's .o and .final_state
 * in fp32, where CASE counts from 0. Each has one head for each checked value head.
 */
recurd_status check_layer(struct workbench *bench, const struct bench_case *loaded, int32_t layer,
                          struct check *check, struct error *error);

#endif

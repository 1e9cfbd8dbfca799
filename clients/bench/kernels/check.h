/*
 * The error of a case against float64, on a sample of its value heads. An error that is out of
 * bounds is a result; the check fails only if the device does, or if a dump cannot be written.
 */
#ifndef CLIENTS_BENCH_KERNELS_CHECK_H
#define CLIENTS_BENCH_KERNELS_CHECK_H

#include "clients/bench/kernels/tensors.h"

#include <jansson.h>

/*
 * Checks the last layer, which has run exactly once since it was loaded, and adds "check" to `row`.
 * With a dump folder it also writes the checked heads of each input, as CASE.q and so on, and
 * CASE.initial_state, and float64's .o and .final_state in fp32. CASE counts from 0.
 */
recurd_status check_case(struct tensors *tensors, json_t *row, struct error *error);

#endif

/*
 * Holds a kernel's results against the reference. Besides the bound on each whole tensor, no tile
 * (one head's state, or 64 of its tokens) may be off by four times as much: in a long sequence the
 * whole would hide a segment that starts from the wrong state.
 */
#ifndef TESTS_KERNELS_COMPARE_H
#define TESTS_KERNELS_COMPARE_H

#include "tests/kernels/problem.h"

struct comparison {
    bool holds;
    double error;
    char fault[96]; /* where it first goes wrong */
};

struct comparison compare_outputs(const struct problem *problem, const char *outputs, double bound);
struct comparison compare_states(const struct problem *problem, const char *pool, double bound);
struct comparison compare_chunk_states(const struct problem *problem, const char *states,
                                       double bound);

#endif

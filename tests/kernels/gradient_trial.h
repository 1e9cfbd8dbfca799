/* A case's backward pass: what float64 makes of it, and runs of it on a device. */
#ifndef TESTS_KERNELS_GRADIENT_TRIAL_H
#define TESTS_KERNELS_GRADIENT_TRIAL_H

#include "kernels/reference/gradients.h"
#include "tests/kernels/problem.h"
#include "tests/kernels/rig.h"

/* States are [K, V] here, and are zero if the case has none. */
struct gradient_problem {
    struct problem problem;
    size_t state_elements; /* of all sequences */
    size_t output_elements;
    double *initial;
    double *d_final;
    double *d_outputs; /* rounded to the inputs' type */
    struct reference_gradients want;
};

void gradient_problem_create(struct gradient_problem *self, const struct kernel_case *source,
                             enum op_kind kind, recurd_dtype dtype);
void gradient_problem_destroy(struct gradient_problem *self);

/*
 * Runs it twice, or as often as the case says. Returns whether every gradient is within its bound,
 * the same each time, and all that changed. `line` receives the errors, and is empty if the device
 * has no such kernel.
 */
bool gradient_trial_run(struct rig *rig, const struct gradient_problem *self,
                        struct advance_choice choice, bool v_first, char *line, size_t line_bytes);

#endif

/* Which kernel must take a problem, and which of its branches. Faults are static strings or NULL.
 */
#ifndef TESTS_KERNELS_EXPECTATION_H
#define TESTS_KERNELS_EXPECTATION_H

#include "tests/kernels/problem.h"

/* Whether the planner may not refuse. If it accepts more than it must, that is checked too. */
bool expectation_must_plan(const struct device_info *device, const struct problem *problem,
                           struct advance_choice choice);

const char *expectation_plan_fault(const struct device_info *device, const struct problem *problem,
                                   struct advance_choice choice, const struct advance_plan *plan);

const char *expectation_profile_fault(const struct problem *problem,
                                      const struct advance_plan *plan,
                                      const struct advance_profile *profile);

bool expectation_is_chunked(enum advance_kernel kernel);

#endif

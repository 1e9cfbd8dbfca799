/* How far a result lies from the reference, and how far it may. */
#ifndef KERNELS_REFERENCE_ACCURACY_H
#define KERNELS_REFERENCE_ACCURACY_H

#include <recurd/types.h>
#include <stdbool.h>
#include <stddef.h>

/* Sums over the elements seen so far. It starts as all zero. */
struct accuracy {
    double squared_error; /* NaN once any element was */
    double squared_value;
    double largest_error;
    double largest_value;
    size_t count;
};

/* The largest accuracy_error() that is allowed. */
struct accuracy_bounds {
    double output;
    double state;
};

/* `hard` inputs are ill-conditioned, or run for more than 4,096 tokens without decay. */
struct accuracy_bounds accuracy_bounds(recurd_dtype inputs, bool hard);

/* The same for a gradient. Those of gates, beta and their parameters are allowed more. */
double accuracy_gradient_bound(recurd_dtype inputs, bool of_gate);

/* What a state's stored type adds to its bound: enough to round once to nearest, not to cut off. */
static inline double accuracy_of_storing(recurd_dtype state_type)
{
    return state_type == RECURD_F32 ? 0 : state_type == RECURD_F16 ? 0x1p-12 : 0x1p-9;
}

void accuracy_add(struct accuracy *accuracy, recurd_dtype dtype, const void *got,
                  const double *want, size_t count);
void accuracy_merge(struct accuracy *accuracy, const struct accuracy *part);

/* RMS(got - want) / RMS(want); 0 if they are equal. */
double accuracy_error(const struct accuracy *accuracy);

/* The error is within `bound`, and no element is off by more than 2% of the largest. NaN fails. */
bool accuracy_within(const struct accuracy *accuracy, double bound);

#endif

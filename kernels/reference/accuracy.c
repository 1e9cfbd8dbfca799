#include "kernels/reference/accuracy.h"

#include "protocol/base/dtype.h"

#include <math.h>

enum {
    BLOCK_ELEMENTS = 256
};

struct accuracy_bounds accuracy_bounds(recurd_dtype inputs, bool hard)
{
    if (inputs == RECURD_F16)
        return (struct accuracy_bounds){0.004, 0.005};
    if (inputs == RECURD_BF16)
        return (struct accuracy_bounds){0.008, 0.008};
    return hard ? (struct accuracy_bounds){1e-4, 1e-4} : (struct accuracy_bounds){1e-5, 1e-5};
}

double accuracy_gradient_bound(recurd_dtype inputs, bool of_gate)
{
    if (inputs == RECURD_F32)
        return 1e-4;
    if (inputs == RECURD_F16)
        return of_gate ? 0.02 : 0.008;
    return of_gate ? 0.03 : 0.016;
}

static double larger(double a, double b)
{
    return a > b ? a : b;
}

void accuracy_add(struct accuracy *accuracy, recurd_dtype dtype, const void *got,
                  const double *want, size_t count)
{
    for (size_t first = 0; first < count; first += BLOCK_ELEMENTS) {
        float values[BLOCK_ELEMENTS];
        struct accuracy block = {.count = count - first};
        if (block.count > BLOCK_ELEMENTS)
            block.count = BLOCK_ELEMENTS;
        dtype_to_f32(dtype, (const char *)got + first * dtype_bytes(dtype), values, block.count);
        for (size_t i = 0; i < block.count; i++) {
            const double value = want[first + i];
            const double error = values[i] - value;
            block.squared_error += error * error;
            block.squared_value += value * value;
            block.largest_error = larger(block.largest_error, fabs(error));
            block.largest_value = larger(block.largest_value, fabs(value));
        }
        accuracy_merge(accuracy, &block);
    }
}

void accuracy_merge(struct accuracy *accuracy, const struct accuracy *part)
{
    accuracy->squared_error += part->squared_error;
    accuracy->squared_value += part->squared_value;
    accuracy->largest_error = larger(accuracy->largest_error, part->largest_error);
    accuracy->largest_value = larger(accuracy->largest_value, part->largest_value);
    accuracy->count += part->count;
}

double accuracy_error(const struct accuracy *accuracy)
{
    if (accuracy->squared_error == 0)
        return 0;
    return sqrt(accuracy->squared_error / accuracy->squared_value);
}

bool accuracy_within(const struct accuracy *accuracy, double bound)
{
    return accuracy_error(accuracy) <= bound &&
           accuracy->largest_error <= 0.02 * accuracy->largest_value;
}

// Operands for careful chunks, on which plain 16-bit ones would lose too much (margins.cuh) or
// overflow.
#pragma once

#include "kernels/cuda/primitives/fragment_state.cuh"

namespace recurd
{

// A block as the sum of a high and a low part.
template <class T>
struct SplitBlock {
    Fragment high, low;

    // Of `factor` times eight numbers.
    DEVICE explicit SplitBlock(const float *x, float factor = 1)
        : high(pack_block<T>([&](int e) { return x[e] * factor; })),
          low(pack_block<T>([&](int e) { return x[e] * factor - element_of<T>(high, e); }))
    {
    }
};

// A power of two that brings the warp's numbers into the range of T, and its inverse.
template <class T>
struct Range {
    float down = 1, up = 1;

    // `size` is the largest magnitude in this lane.
    DEVICE explicit Range(float size)
    {
        if constexpr (IS_HALF<T>) {
            constexpr int BIAS = 127, LARGEST_EXPONENT = 14;
            const int exponent = __reduce_max_sync(ALL_LANES, __float_as_uint(size)) >> 23;
            const int excess = min(max(exponent - BIAS - LARGEST_EXPONENT, 0), BIAS - 1);
            down = __int_as_float((BIAS - excess) << 23);
            up = __int_as_float((BIAS + excess) << 23);
        }
    }
};

} // namespace recurd

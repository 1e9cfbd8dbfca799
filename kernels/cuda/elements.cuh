// Reading, writing and converting elements.
#pragma once

#include "kernels/cuda/gpu.h"
#include "kernels/cuda/warp.cuh"

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <type_traits>

namespace recurd
{

using bf16 = __nv_bfloat16;

template <class T>
constexpr bool IS_HALF = std::is_same_v<T, half>;

// Two 16-bit elements in one register, the first in the low bits.
template <class T>
DEVICE uint32_t pack(float first, float second)
{
    uint32_t pair;
    if constexpr (IS_HALF<T>)
        asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
    else
        asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
    return pair;
}

template <class T>
DEVICE float2 unpack(uint32_t pair)
{
    if constexpr (IS_HALF<T>)
        return __half22float2(reinterpret_cast<const half2 &>(pair));
    else
        return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
}

// Loading is apart from converting, so that a load can stay in flight across other work.
DEVICE uint32_t load_bits(const advance_tensor &tensor, int64_t token, int offset)
{
    const int64_t index = token * tensor.token_stride + offset;
    return tensor.dtype == RECURD_F32 ? static_cast<const uint32_t *>(tensor.data)[index]
                                      : static_cast<const uint16_t *>(tensor.data)[index];
}

DEVICE float bits_to_float(uint32_t bits, recurd_dtype dtype)
{
    return dtype == RECURD_F32   ? __uint_as_float(bits)
           : dtype == RECURD_F16 ? unpack<half>(bits).x
                                 : unpack<bf16>(bits).x;
}

DEVICE float load_element(const advance_tensor &tensor, int64_t token, int offset)
{
    return bits_to_float(load_bits(tensor, token, offset), tensor.dtype);
}

DEVICE void store_element(void *data, recurd_dtype dtype, int64_t index, float x)
{
    if (dtype == RECURD_F32)
        static_cast<float *>(data)[index] = x;
    else
        static_cast<uint16_t *>(data)[index] =
            dtype == RECURD_F16 ? pack<half>(x, 0) : pack<bf16>(x, 0);
}

// Four neighbours in a row of a dense fp32 matrix; `column` is a multiple of 4. What lies outside
// the matrix reads as zero and is not written.
struct Extent {
    int rows;
    int columns;

    DEVICE float4 load4(const float *matrix, int row, int column) const
    {
        const float *at = matrix + row * columns + column;
        const int count = row < rows ? columns - column : 0;
        if (columns % 4 == 0)
            return count > 0 ? *reinterpret_cast<const float4 *>(at) : float4{};
        return {count > 0 ? at[0] : 0, count > 1 ? at[1] : 0, count > 2 ? at[2] : 0,
                count > 3 ? at[3] : 0};
    }

    DEVICE void store4(float *matrix, int row, int column, float4 x) const
    {
        float *at = matrix + row * columns + column;
        const int count = row < rows ? columns - column : 0;
        if (columns % 4 == 0) {
            if (count > 0)
                *reinterpret_cast<float4 *>(at) = x;
            return;
        }
        const float parts[] = {x.x, x.y, x.z, x.w};
#pragma unroll
        for (int i = 0; i < 4; i++)
            if (i < count)
                at[i] = parts[i];
    }
};

// The larger magnitude, or NaN if either is NaN.
DEVICE float max_magnitude(float a, float b)
{
    float larger;
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(fabsf(a)), "f"(fabsf(b)));
    return larger;
}

DEVICE float fast_exp2(float x)
{
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
    return power;
}

} // namespace recurd

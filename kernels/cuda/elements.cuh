// Reading, writing and converting elements.
#pragma once

#include "kernels/cuda/gpu.h"
#include "kernels/cuda/warp.cuh"

#include <cmath>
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

// For a 16-bit type.
DEVICE uint32_t pack(recurd_dtype dtype, float first, float second)
{
    return dtype == RECURD_F16 ? pack<half>(first, second) : pack<bf16>(first, second);
}

DEVICE float rounded(recurd_dtype dtype, float x)
{
    return dtype == RECURD_F32 ? x : bits_to_float(pack(dtype, x, 0), dtype);
}

DEVICE void store_element(void *data, recurd_dtype dtype, int64_t index, float x)
{
    if (dtype == RECURD_F32)
        static_cast<float *>(data)[index] = x;
    else
        static_cast<uint16_t *>(data)[index] = pack(dtype, x, 0);
}

HOST_DEVICE int element_bytes(recurd_dtype dtype)
{
    return dtype == RECURD_F32 ? 4 : 2;
}

// Four neighbours, aligned to their whole size.
DEVICE float4 load_quad(const float *at)
{
    return *reinterpret_cast<const float4 *>(at);
}

template <class T>
DEVICE float4 load_quad(const T *at)
{
    const uint2 pairs = *reinterpret_cast<const uint2 *>(at);
    const float2 low = unpack<T>(pairs.x), high = unpack<T>(pairs.y);
    return {low.x, low.y, high.x, high.y};
}

DEVICE void store_quad(float *at, const float4 &quad)
{
    *reinterpret_cast<float4 *>(at) = quad;
}

template <class T>
DEVICE void store_quad(T *at, const float4 &quad)
{
    *reinterpret_cast<uint2 *>(at) = {pack<T>(quad.x, quad.y), pack<T>(quad.z, quad.w)};
}

// Of a dense matrix.
struct Extent {
    int rows;
    int columns;
};

// Several groups of four neighbours in a matrix: quads[i] is in row place(i).x, from column
// place(i).y, a multiple of 4. What lies outside the matrix reads as zero and is not written.
template <int COUNT, class T, class Place>
DEVICE void load_quads(float4 (&quads)[COUNT], const T *matrix, Extent extent, Place place)
{
    const auto for_each = [&](auto load) {
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            const int2 at = place(i);
            quads[i] = load(matrix + (at.x * extent.columns + at.y),
                            at.x < extent.rows ? extent.columns - at.y : 0);
        }
    };
    if (__builtin_expect(extent.columns % 4 == 0, true))
        for_each([](const T *at, int count) { return count > 0 ? load_quad(at) : float4{}; });
    else
        for_each([](const T *at, int count) {
            const auto element = [&](int i) { return i < count ? float(at[i]) : 0; };
            return float4{element(0), element(1), element(2), element(3)};
        });
}

template <int COUNT, class T, class Place>
DEVICE void store_quads(const float4 (&quads)[COUNT], T *matrix, Extent extent, Place place)
{
    const auto for_each = [&](auto store) {
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            const int2 at = place(i);
            if (at.x < extent.rows && at.y < extent.columns)
                store(matrix + (at.x * extent.columns + at.y), extent.columns - at.y, quads[i]);
        }
    };
    if (__builtin_expect(extent.columns % 4 == 0, true))
        for_each([](T *at, int, const float4 &quad) { store_quad(at, quad); });
    else
        for_each([](T *at, int count, const float4 &quad) {
#pragma unroll
            for (int i = 0; i < 4; i++)
                if (i < count)
                    at[i] = T((&quad.x)[i]);
        });
}

// Among value(0) to value(COUNT - 1), or NaN if one of them is.
template <int COUNT, class Value>
DEVICE float largest_magnitude(Value value)
{
    const auto larger = [](float a, float b) {
        asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
        return a;
    };
    float sizes[4] = {};
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        sizes[i % 4] = larger(sizes[i % 4], fabsf(value(i)));
    return larger(larger(sizes[0], sizes[1]), larger(sizes[2], sizes[3]));
}

DEVICE float fast_exp2(float x)
{
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
    return power;
}

// Within a few units in the last place of fp32.
DEVICE float fast_sigmoid(float x)
{
    return __fdividef(1, 1 + fast_exp2(-float(M_LOG2E) * x));
}

DEVICE float silu(float x)
{
    return x * fast_sigmoid(x);
}

} // namespace recurd

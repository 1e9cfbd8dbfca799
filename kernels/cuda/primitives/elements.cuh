// Reading, writing and converting elements.
#pragma once

#include "kernels/cuda/primitives/warp.cuh"
#include "kernels/cuda/runtime/gpu.h"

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

// Calls use() on `data`, as a pointer to elements of that type.
template <class Use>
DEVICE void with_type(void *data, recurd_dtype dtype, Use use)
{
    if (dtype == RECURD_F32)
        use(static_cast<float *>(data));
    else if (dtype == RECURD_BF16)
        use(static_cast<bf16 *>(data));
    else
        use(static_cast<half *>(data));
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
    const float wide = __uint_as_float(bits << (dtype == RECURD_BF16 ? 16 : 0));
    const float narrow = unpack<half>(bits).x;
    return dtype == RECURD_F16 ? narrow : wide;
}

DEVICE float load_element(const advance_tensor &tensor, int64_t token, int offset)
{
    return bits_to_float(load_bits(tensor, token, offset), tensor.dtype);
}

// A lane's share of `count` neighbours, found ahead of the time to fetch it.
template <int COUNT>
struct Located {
    const void *first;
    int wide, narrow; // how many neighbours lie from there on, of 32 bits or of 16
    recurd_dtype dtype;

    DEVICE static Located across_warp(const advance_tensor &tensor, int64_t token, int offset,
                                      int count)
    {
        const bool is_wide = tensor.dtype == RECURD_F32;
        const int64_t index = token * tensor.token_stride + (offset + lane_index());
        const int reach = tensor.data ? count - lane_index() : 0;
        return {opaque(static_cast<const char *>(tensor.data) + index * (is_wide ? 4 : 2)),
                opaque(is_wide ? reach : 0), opaque(is_wide ? 0 : reach), tensor.dtype};
    }
};

// A few elements of a tensor of any type. Their loads all start at once, and nothing waits for them
// until one is asked for. Those of an absent tensor are zero.
template <int COUNT>
class Fetched
{
  public:
    Fetched() = default;

    // Element i lies i `stride` past the first, and is zero unless has(i).
    template <class Has>
    DEVICE Fetched(const advance_tensor &tensor, int64_t token, int offset, int64_t stride, Has has)
        : dtype(tensor.dtype)
    {
        const auto load = [&](const auto *data) {
            const auto *first = data + (token * tensor.token_stride + offset);
#pragma unroll
            for (int i = 0; i < COUNT; i++)
                if (has(i))
                    bits[i] = first[i * stride];
        };
        if (!tensor.data)
            return;
        if (dtype == RECURD_F32)
            load(static_cast<const uint32_t *>(tensor.data));
        else
            load(static_cast<const uint16_t *>(tensor.data));
    }

    DEVICE Fetched(const Located<COUNT> &at) : dtype(at.dtype)
    {
        __builtin_assume(__isGlobal(at.first));
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            // Two loads into one register would wait for each other.
            const uint32_t wide =
                i * WARP < at.wide ? static_cast<const uint32_t *>(at.first)[i * WARP] : 0;
            const uint32_t narrow =
                i * WARP < at.narrow ? static_cast<const uint16_t *>(at.first)[i * WARP] : 0;
            bits[i] = wide | narrow;
        }
    }

    // A lane's share of `count` neighbours.
    DEVICE static Fetched across_warp(const advance_tensor &tensor, int64_t token, int offset,
                                      int count)
    {
        const int lane = opaque(threadIdx.x) & (WARP - 1);
        return {tensor, token, offset + lane, WARP, [&](int i) { return i * WARP + lane < count; }};
    }

    DEVICE float operator[](int i) const
    {
        return bits_to_float(opaque(bits[i]), dtype);
    }

  private:
    uint32_t bits[COUNT] = {};
    recurd_dtype dtype = RECURD_F32;
};

DEVICE Fetched<1> fetch_element(const advance_tensor &tensor, int64_t token, int offset,
                                bool present = true)
{
    return {tensor, token, offset, 0, [&](int) { return present; }};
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

template <class Item, int COUNT>
struct alignas(COUNT * sizeof(Item)) Neighbours {
    Item of[COUNT];
};

// In one load.
template <int COUNT, class Item>
DEVICE auto neighbours(const Item &first)
{
    return reinterpret_cast<const Neighbours<Item, COUNT> &>(first);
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

// Of a state, which is not read again before far more has passed through L2.
template <class T>
DEVICE void store_passing(T *at, const float4 &quad)
{
    if constexpr (std::is_same_v<T, float>)
        __stcs(reinterpret_cast<float4 *>(at), quad);
    else
        __stcs(reinterpret_cast<uint2 *>(at), {pack<T>(quad.x, quad.y), pack<T>(quad.z, quad.w)});
}

DEVICE float4 scaled(const float4 &quad, float factor)
{
    return {quad.x * factor, quad.y * factor, quad.z * factor, quad.w * factor};
}

DEVICE void add_products(float4 &sums, const float4 &a, const float4 &b)
{
    sums = {fmaf(a.x, b.x, sums.x), fmaf(a.y, b.y, sums.y), fmaf(a.z, b.z, sums.z),
            fmaf(a.w, b.w, sums.w)};
}

DEVICE void add_scaled(float4 &sums, const float4 &quad, float factor)
{
    add_products(sums, quad, {factor, factor, factor, factor});
}

DEVICE float sum_of(const float4 &quad)
{
    return (quad.x + quad.y) + (quad.z + quad.w);
}

DEVICE void prefetch(const void *address)
{
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// A whole stretch, aligned to 16 bytes. Before sm_90 this does nothing.
DEVICE void prefetch_bytes(const void *from, int bytes)
{
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#endif
}

// Of a dense matrix.
struct Extent {
    int rows;
    int columns;
};

// Several groups of four neighbours in a matrix: quads[i] is in row place(i).x, from column
// place(i).y, a multiple of 4. What lies outside the matrix reads as zero.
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

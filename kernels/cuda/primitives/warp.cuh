// Lanes, reductions, named barriers and the hand-over between kernels.
#pragma once

#include <cstdint>

#define DEVICE __device__ __forceinline__
#define HOST_DEVICE __host__ __device__ __forceinline__

namespace recurd
{

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffff;

template <class Integer>
HOST_DEVICE constexpr Integer divide_up(Integer dividend, Integer divisor)
{
    return (dividend + divisor - 1) / divisor;
}

DEVICE int lane_index()
{
    return threadIdx.x % WARP;
}

// Tells the compiler that x is the same in every lane.
DEVICE int uniform(int x)
{
    return __shfl_sync(ALL_LANES, x, 0);
}

DEVICE int warp_index()
{
    return uniform(threadIdx.x / WARP);
}

// Hides where a value came from. Where registers are scarce, this stops the compiler from computing
// all that follows from it ahead of a loop, and then spilling it.
DEVICE int opaque(int x)
{
    asm volatile("" : "+r"(x));
    return x;
}

template <class T>
DEVICE T *opaque(T *pointer)
{
    asm volatile("" : "+l"(pointer));
    return pointer;
}

// Sums over the lanes whose indices differ only in the bits from FIRST up to, but not at, END.
template <int FIRST = 1, int END = WARP>
DEVICE float lane_sum(float x)
{
#pragma unroll
    for (int bit = FIRST; bit < END; bit *= 2)
        x += __shfl_xor_sync(ALL_LANES, x, bit);
    return x;
}

// The same over the warp for several numbers, whose rounds then overlap.
template <class... Floats>
DEVICE void sum_together(Floats &...x)
{
#pragma unroll
    for (int bit = 1; bit < WARP; bit *= 2)
        ((x += __shfl_xor_sync(ALL_LANES, x, bit)), ...);
}

// Sums each of COUNT numbers over every LANES neighbouring lanes. In each round a lane gives away
// half of those that it has left, and in the end calls take(index, sum) on its own.
template <int LANES, int COUNT, class Take>
DEVICE void sum_apart(const float (&x)[COUNT], Take take, int first = 0)
{
    if constexpr (LANES > 1 && COUNT > 1) {
        const bool upper = lane_index() & LANES / 2;
        float kept[COUNT / 2];
#pragma unroll
        for (int i = 0; i < COUNT / 2; i++) {
            const float low = x[i], high = x[COUNT / 2 + i];
            kept[i] =
                (upper ? high : low) + __shfl_xor_sync(ALL_LANES, upper ? low : high, LANES / 2);
        }
        sum_apart<LANES / 2>(kept, take, upper ? first + COUNT / 2 : first);
    } else {
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            if (const float sum = lane_sum<1, LANES>(x[i]); lane_index() % LANES == 0)
                take(first + i, sum);
    }
}

// The sum over this lane and those before it.
template <class Number>
DEVICE Number running_sum(Number x)
{
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) {
        const Number earlier = __shfl_up_sync(ALL_LANES, x, distance);
        if (lane_index() >= distance)
            x += earlier;
    }
    return x;
}

// A barrier among some of a block's warps. Number 0 belongs to __syncthreads().
struct NamedBarrier {
    int number;
    int threads;

    DEVICE void sync() const
    {
        asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
    }

    // For all of a block's warps, where they come to it by different instructions.
    DEVICE void meet() const
    {
        asm volatile("barrier.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
    }

    // Counts this warp in, and goes on without waiting.
    DEVICE void arrive() const
    {
        asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory");
    }

    DEVICE bool any(bool vote) const
    {
        uint32_t result;
        asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; bar.red.or.pred p, %1, %2, p;"
                     "  selp.u32 %0, 1, 0, p; }"
                     : "=r"(result)
                     : "r"(number), "r"(threads), "r"(uint32_t(vote))
                     : "memory");
        return result;
    }
};

DEVICE void let_next_kernel_start()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

DEVICE void await_last_kernel()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Every thread calls this before it touches global memory. It lets the next kernel in the stream
// start its own set-up, and waits until the one before has finished.
DEVICE void await_earlier_kernels()
{
    let_next_kernel_start();
    await_last_kernel();
}

} // namespace recurd

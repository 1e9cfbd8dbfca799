/*
 * The vector types of the inner loops. The build compiles their files once for each instruction
 * set, and says which in SWEEP_AVX512 or SWEEP_AVX2.
 */
#ifndef KERNELS_CPU_LANES_H
#define KERNELS_CPU_LANES_H

#include "kernels/cpu/sweep.h"

#if defined(SWEEP_AVX512)
#define FOR_ISA(name) name##_avx512
#define ISA_NAME "AVX512"
#define LANES 16
#elif defined(SWEEP_AVX2)
#define FOR_ISA(name) name##_avx2
#define ISA_NAME "AVX2"
#define LANES 8
#else
#define FOR_ISA(name) name##_portable
#define ISA_NAME "portable"
#define LANES 4
#endif

#define INLINE static inline __attribute__((always_inline))

typedef float vector __attribute__((vector_size(LANES * sizeof(float)), aligned(4), may_alias));
typedef float quad __attribute__((vector_size(4 * sizeof(float)), aligned(4), may_alias));

INLINE float sum_lanes(vector lanes)
{
    const quad *quads = (const quad *)&lanes;
    quad sum = quads[0];
    for (int i = 1; i < LANES / 4; i++)
        sum += quads[i];
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

extern const struct elementwise FOR_ISA(elementwise);

#endif

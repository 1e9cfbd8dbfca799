/*
 * A state that decays passes through the denormal numbers, on which many processors are a hundred
 * times slower. The kernels therefore run with them flushed to zero.
 */
#ifndef KERNELS_CPU_RUNTIME_DENORMALS_H
#define KERNELS_CPU_RUNTIME_DENORMALS_H

#include <stdint.h>

#ifdef __x86_64__
#include <pmmintrin.h>
#endif

static inline void denormals_restore(uint64_t mode)
{
#if defined(__x86_64__)
    _mm_setcsr((unsigned)mode);
#elif defined(__aarch64__)
    __asm__ volatile("msr fpcr, %0" : : "r"(mode));
#else
    (void)mode;
#endif
}

/* Applies to the calling thread, and returns its previous mode. */
static inline uint64_t denormals_flush(void)
{
    uint64_t mode = 0;
#if defined(__x86_64__)
    mode = _mm_getcsr();
    denormals_restore(mode | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON);
#elif defined(__aarch64__)
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    denormals_restore(mode | 1U << 24);
#endif
    return mode;
}

#endif

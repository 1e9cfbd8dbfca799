/* A parallel loop for the reference, which shares no threads and no code with what it checks. */
#ifndef KERNELS_REFERENCE_PARALLEL_H
#define KERNELS_REFERENCE_PARALLEL_H

#include <stdint.h>

/* Tests spend their time in a few loops of a fixed size, which sanitizers would slow tenfold. */
#if defined(__x86_64__) && !defined(__clang__)
#define INNER_LOOP                                                                                 \
    __attribute__((target_clones("avx2", "default"), no_sanitize("address", "undefined")))
#else
#define INNER_LOOP
#endif

/* Calls `body` for each index in [0, count) on all of this process's cores, and waits for it. */
void parallel_for(int64_t count, void (*body)(const void *context, int64_t index),
                  const void *context);

#endif

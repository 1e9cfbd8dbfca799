/* A parallel loop for the reference, which shares no threads and no code with what it checks. */
#ifndef KERNELS_REFERENCE_PARALLEL_H
#define KERNELS_REFERENCE_PARALLEL_H

#include <stdint.h>

/* Calls `body` for each index in [0, count) on all of this process's cores, and waits for it. */
void parallel_for(int64_t count, void (*body)(const void *context, int64_t index),
                  const void *context);

#endif

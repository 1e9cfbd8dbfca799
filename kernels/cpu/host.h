/* What this process may use of the machine, counting the limits of its container. */
#ifndef KERNELS_CPU_HOST_H
#define KERNELS_CPU_HOST_H

#include <stddef.h>
#include <stdint.h>

enum {
    CACHE_LINE_BYTES = 64
};

/* The processors in the affinity mask, or as many as the cgroup's quota can keep busy. */
int host_processors(void);

size_t host_free_bytes(void);

#endif

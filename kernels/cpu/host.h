/*
 * What this process may use of the machine, counting the limits of its cgroup and of every group
 * above that. A file that cannot be read sets no limit. `root` is the folder that holds proc/ and
 * sys/: "" but in tests.
 */
#ifndef KERNELS_CPU_HOST_H
#define KERNELS_CPU_HOST_H

#include <stddef.h>
#include <stdint.h>

enum {
    CACHE_LINE_BYTES = 64
};

/* The processors in the affinity mask, or as many as the cgroup's quota can keep busy. */
int host_processors(const char *root);

size_t host_free_bytes(const char *root);
size_t host_total_bytes(const char *root);

#endif

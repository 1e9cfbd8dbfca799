/* The memory that kernels can reach: the device's, and the host's while it is pinned. Any thread.
 */
#ifndef TESTS_EMULATOR_ALLOCATIONS_H
#define TESTS_EMULATOR_ALLOCATIONS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct range {
    uint64_t start;
    size_t bytes;
    char *host;
};

static inline bool range_holds(struct range range, uint64_t address, size_t bytes)
{
    return bytes <= range.bytes && address - range.start <= range.bytes - bytes;
}

/* Returns the address of new device memory that is filled with a byte, or 0. */
uint64_t allocation_create(size_t bytes, int fill);

/* The allocation around an address, or an empty range. Mapped blocks that touch count as one. */
struct range allocation_find(uint64_t address);

char *allocation_on_host(uint64_t address);

#endif

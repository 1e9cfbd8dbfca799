#include "kernels/cpu/huge_pages.h"

#include "protocol/base/size.h"

#include <errno.h>
#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25 /* since Linux 6.1 */
#endif

enum {
    HUGE_BYTES = 2 << 20
};

void *huge_pages_map(int descriptor, size_t bytes, int protection)
{
    bytes = size_round_up(bytes, (size_t)sysconf(_SC_PAGESIZE));
    char *range = mmap(NULL, bytes + HUGE_BYTES, PROT_NONE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (range == MAP_FAILED)
        return MAP_FAILED;
    const size_t before = -(uintptr_t)range % HUGE_BYTES;
    if (mmap(range + before, bytes, protection, MAP_SHARED | MAP_FIXED, descriptor, 0) ==
        MAP_FAILED) {
        const int failure = errno;
        munmap(range, bytes + HUGE_BYTES);
        errno = failure;
        return MAP_FAILED;
    }
    if (before > 0)
        munmap(range, before);
    munmap(range + before + bytes, HUGE_BYTES - before);
    return range + before;
}

/* Collapsing is allowed whatever the system's default, but passes over a range with no page. */
void huge_pages_fill(char *memory, size_t bytes)
{
    for (size_t at = 0; at < bytes; at += HUGE_BYTES)
        memory[at] = 0;
    madvise(memory, bytes, MADV_COLLAPSE);
}

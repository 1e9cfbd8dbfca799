/*
 * Huge pages for memory that processes share. Linux by default gives a memfd only small ones, which
 * are several times slower to fill, to map and to pin. Where it has no huge pages, the memory works
 * all the same.
 */
#ifndef KERNELS_CPU_HUGE_PAGES_H
#define KERNELS_CPU_HUGE_PAGES_H

#include <stddef.h>

enum {
    /* Host memory that both the daemon and its callers pin is pinned in blocks of this size. */
    HUGE_PAGES_BLOCK_BYTES = 32 << 20
};

/* A shared mmap() of the whole file, at the start of a huge page. MAP_FAILED, with errno, or it. */
void *huge_pages_map(int descriptor, size_t bytes, int protection);

/* Asks for huge pages behind a part of such a mapping, which is writable and still all zero. */
void huge_pages_fill(char *memory, size_t bytes);

#endif

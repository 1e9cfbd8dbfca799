/* The monotonic clock, for deadlines and timings. */
#ifndef PROTOCOL_BASE_CLOCK_H
#define PROTOCOL_BASE_CLOCK_H

#include <stdint.h>
#include <time.h>

static inline int64_t clock_now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

#endif

/*
 * Advances one strip of a state, chunk by chunk, in fp32.
 *
 * A column's arithmetic depends on its own sequence alone, and never on the strip that it falls in.
 * Results are therefore bit-equal whatever the batch and the number of threads.
 */
#ifndef KERNELS_CPU_RECURRENCE_H
#define KERNELS_CPU_RECURRENCE_H

#include "kernels/cpu/chunk.h"

struct recurrence_scratch {
    alignas(CACHE_LINE_BYTES) float tiles[OP_MAX_HEAD_DIM * OP_MAX_HEAD_DIM];
    struct reader reader;
    struct chunk chunk;
};

/* Strips of one advance may run at the same time, each with its own scratch. */
void recurrence_run(const struct advance *advance, const struct strip *strip,
                    const struct sweeper *sweeper, struct recurrence_scratch *scratch);

#endif

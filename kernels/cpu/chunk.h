/* Turns an operator's tensors into chunks for the sweep: conversions, norms, gates and beta. */
#ifndef KERNELS_CPU_CHUNK_H
#define KERNELS_CPU_CHUNK_H

#include "kernels/advance.h"
#include "kernels/cpu/sweep.h"

/* Some value columns of one head of one sequence: the unit of work of a thread. */
struct strip {
    int32_t sequence;
    int32_t head;
    int32_t column; /* the first; a multiple of the tile's width */
    int32_t columns;
};

struct chunk_reader {
    const struct advance *advance;
    const struct strip *strip;
    const struct sweeper *sweeper;
    int32_t next; /* packed rows */
    int32_t end;
};

/* Prepares the next chunk. The reader must have tokens left. */
void chunk_read(struct chunk_reader *reader, struct sweep_chunk *chunk);

/* Stores the outputs that sweeps have left in the chunk read last. */
void chunk_write(const struct chunk_reader *reader, const struct sweep_chunk *chunk);

/* Sets the outputs of all the tokens that are left to zero. */
void chunk_clear_outputs(const struct chunk_reader *reader);

#endif

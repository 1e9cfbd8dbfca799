/*
 * Records what a few tokens do to a state, in their order, as a chunk for the sweep. Decays only
 * ever multiply, so no gate is too steep.
 */
#ifndef KERNELS_CPU_CHUNK_H
#define KERNELS_CPU_CHUNK_H

#include "kernels/cpu/reader.h"

struct chunk {
    struct sweep_chunk sweep;
    const struct elementwise *math;
    int32_t rows;

    /* With a gate for each head: the share that is left of the old state, and of each write. */
    double gate;
    double of_state;
    double of_write[SWEEP_STEPS];

    /* With one for each row, the written keys decay instead. */
    struct sweep_vector of_rows;

    float recall_gains[SWEEP_STEPS]; /* from chunk_recall_key(), or 0; a ring keeps them */
    struct sweep_vector probes[2 * SWEEP_STEPS];
};

void chunk_begin(struct chunk *chunk, const struct reader *reader);

/* The next step, without reads so far. Its key and its values are the caller's to fill. */
struct sweep_step *chunk_step(struct chunk *chunk);

/* Room for the vector of the next read. */
static inline struct sweep_vector *chunk_probe(struct chunk *chunk)
{
    return &chunk->probes[chunk->sweep.probe_count];
}

/* S = e^gate S */
void chunk_decay(struct chunk *chunk, double gate);

/* S = diag(e^gates) S. The gates are used up. */
void chunk_decay_rows(struct chunk *chunk, struct sweep_vector *gates);

/* Makes `read` give gain S'x, of the state as it is now. `x` must last as long as the chunk. */
void chunk_read(struct chunk *chunk, struct sweep_read *read, const struct sweep_vector *x,
                double gain);

/* Makes the next step recall gain S'k, for its own key. */
void chunk_recall_key(struct chunk *chunk, double gain);

/* S += k (value_gain v + its recall)', which ends the step. */
void chunk_write(struct chunk *chunk, double value_gain);

void chunk_end(struct chunk *chunk);

#endif

/*
 * The CPU's rings. Deferring a write saves the CPU nothing, so a ring holds only the pending rows
 * of a draft. Every advance with rings first takes the accepted rows into the state, which leaves
 * the ring empty. All zero is an empty ring.
 */
#ifndef KERNELS_CPU_RING_H
#define KERNELS_CPU_RING_H

#include "kernels/cpu/chunk.h"

/* Appends a strip's share of the chunk, which must be the reader's last token alone. */
void ring_record(const struct reader *reader, const struct chunk *chunk);

/* Takes one head's accepted rows into its state, and empties its part of the ring. */
void ring_settle(const struct advance *advance, int32_t sequence, int32_t head);

#endif

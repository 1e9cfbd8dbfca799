/* Each operator's formula, as reads, decays and writes of a chunk. */
#ifndef KERNELS_CPU_RULES_H
#define KERNELS_CPU_RULES_H

#include "kernels/cpu/chunk.h"

/* The steps that one token takes. */
int32_t rules_steps(const struct advance *advance);

/* Fills the chunk with the reader's next tokens before the row `end`: at least one. */
void rules_prepare(struct reader *reader, int32_t end, struct chunk *chunk);

/* Stores the outputs that sweeps have left in the chunk prepared last. */
void rules_store_outputs(const struct reader *reader, struct chunk *chunk);

/* Sets the outputs of all the reader's tokens to zero. */
void rules_clear_outputs(const struct reader *reader);

#endif

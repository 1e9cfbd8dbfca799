/* Turns an operator's tensors into the tokens of a sweep: conversions, norms, gates and beta. */
#ifndef KERNELS_CPU_TOKENS_H
#define KERNELS_CPU_TOKENS_H

#include "kernels/advance.h"
#include "kernels/cpu/sweep.h"

#include <stdalign.h>

enum {
    TOKENS_PER_BLOCK = 64
};

/* Some value columns of one head of one sequence: the unit of work of a thread. */
struct strip {
    int32_t sequence;
    int32_t head;
    int32_t column; /* the first; a multiple of the tile's width */
    int32_t columns;
};

struct token_block {
    alignas(64) float q[TOKENS_PER_BLOCK * OP_MAX_HEAD_DIM];
    alignas(64) float k[TOKENS_PER_BLOCK * OP_MAX_HEAD_DIM];
    alignas(64) float values[TOKENS_PER_BLOCK * OP_MAX_HEAD_DIM];
    struct sweep_token tokens[TOKENS_PER_BLOCK];
    int32_t first; /* the packed row of tokens[0] */
    int32_t count;
};

struct token_reader {
    const struct advance *advance;
    const struct strip *strip;
    const struct sweeper *sweeper;
    int32_t next; /* packed rows */
    int32_t end;
    double pending_gate; /* log c: the decay that the tiles still owe; 0 at either end */
};

/* Prepares the next block. The reader must have tokens left. */
void tokens_read(struct token_reader *reader, struct token_block *block);

/* Stores the outputs that sweeps have left in the block. */
void tokens_write(const struct token_reader *reader, const struct token_block *block);

/* Where a strip's outputs for one packed row belong. */
void *tokens_output(const struct advance *advance, const struct strip *strip, int32_t row);

#endif

/*
 * A checkpoint that lies ahead of its sequence. Its room is taken when it is declared. Advances
 * stop at its position, and each layer is copied there before it goes on. Loop thread only.
 */
#ifndef CACHE_OPS_SCHEDULED_CHECKPOINT_H
#define CACHE_OPS_SCHEDULED_CHECKPOINT_H

#include "cache/engine/cache_op.h"

enum {
    MAX_SCHEDULED_CHECKPOINTS = 64 /* of one sequence */
};

/* How many of a layer's next `tokens` come before the next declared position. */
int32_t scheduled_checkpoint_cut(const struct sequence *sequence, int32_t layer, int32_t tokens);

/* The layer has just taken in that many. One that it has passed without a stop is abandoned. */
void scheduled_checkpoint_note_advance(struct cache *cache, struct sequence *sequence,
                                       int32_t layer, int32_t tokens);

void scheduled_checkpoint_abandon_all(struct cache *cache, struct sequence *sequence);

/* The steps that declare the order's checkpoint, for an operation that has its turn. */
extern cache_op_step_fn *const scheduled_checkpoint_steps[];

#endif

/*
 * A checkpoint that lies ahead of its sequence. Its room is taken when it is declared. Advances
 * stop at its position, and each layer is copied there before it goes on. If a copy fails,
 * or the sequence takes another way, the checkpoint is abandoned.
 */
#ifndef CACHE_OPS_SCHEDULED_CHECKPOINT_H
#define CACHE_OPS_SCHEDULED_CHECKPOINT_H

#include "cache/engine/cache_op.h"

/* The layer has just taken in that many. One that it has passed without a stop is abandoned. */
void scheduled_checkpoint_note_advance(struct cache *cache, struct sequence *sequence,
                                       int32_t layer, int32_t tokens);

/* The steps that declare the checkpoint of the args, for an operation that has its turn. */
extern cache_op_step_fn *const scheduled_checkpoint_steps[];

#endif

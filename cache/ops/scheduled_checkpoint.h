/*
 * A checkpoint that lies ahead of its sequence. Its room is taken when it is declared. Advances
 * stop at its position, and each layer is copied there before it goes on. Loop thread only.
 */
#ifndef CACHE_OPS_SCHEDULED_CHECKPOINT_H
#define CACHE_OPS_SCHEDULED_CHECKPOINT_H

#include "cache/engine/cache_op.h"

enum {
    DECLARATION_MOST = 64 /* of one sequence */
};

/* How many of a layer's next `tokens` come before the next declared position. */
int32_t declaration_cut(const struct sequence *sequence, int32_t layer, int32_t tokens);

/* The layer has just taken in that many. One that it has passed without a stop is abandoned. */
void declaration_note_advance(struct cache *cache, struct sequence *sequence, int32_t layer,
                              int32_t tokens);

void declaration_abandon_all(struct cache *cache, struct sequence *sequence);

/* The steps that declare the order's checkpoint, for an errand that has its turn. */
extern errand_step_fn *const declaration_steps[];

#endif

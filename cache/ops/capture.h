/*
 * The steps with which an operation comes by a checkpoint: the one that its order names, or one of
 * the sequence as it is. Checkpoint, save and fork all begin so, once they have their turn.
 */
#ifndef CACHE_OPS_CAPTURE_H
#define CACHE_OPS_CAPTURE_H

#include "cache/engine/residency.h"

/*
 * Sets `operation->checkpoint`, which is listed, has been verified, and has the order's tokens and
 * attachments. In a plan, these are the first steps.
 */
#define CAPTURE_STEPS                                                                              \
    cache_op_await_turn, residency_settle, cache_op_check_halt, capture_observe, capture_choose,   \
        capture_prepare, capture_copy, capture_observe_again, capture_enlist

/* For a leased sequence: reads its positions from the slot; and checks that they have not moved. */
recurd_status capture_observe(struct cache_op *op);
recurd_status capture_observe_again(struct cache_op *op);

recurd_status capture_choose(struct cache_op *op);
recurd_status capture_prepare(struct cache_op *op);
recurd_status capture_copy(struct cache_op *op);
recurd_status capture_enlist(struct cache_op *op);

/*
 * Finds the checkpoint that the order names. It is NULL if the sequence itself is meant, which is
 * then whole and sound.
 */
recurd_status capture_find(struct cache_op *op, struct checkpoint **named);

/* Lists a checkpoint of the sequence as it is, whole or not, unless it has one. Returns it or NULL.
 */
struct checkpoint *capture_clean(struct cache *cache, struct sequence *sequence,
                                 struct error *error);

/* RECURD_DAMAGED if the operation's checkpoint has been lost. */
recurd_status capture_check_intact(struct cache_op *op);

#endif

/*
 * The steps with which an operation comes by a checkpoint: the one that its args name, or one of
 * the sequence as it is. Checkpoint, save and fork all begin so.
 *
 * The steps choose, plan and then act. Up to the plan, a new checkpoint is hidden, so an operation
 * that is refused as not whole, not found or full leaves nothing that a caller could see.
 */
#ifndef CACHE_OPS_CAPTURE_H
#define CACHE_OPS_CAPTURE_H

#include "cache/engine/residency.h"
#include "cache/ops/attaching.h"
#include "cache/ops/plan.h"

/* They leave `op->checkpoint` listed and verified, with the cargo of the args. */
#define CAPTURE_STEPS                                                                              \
    cache_op_await_turn, residency_settle, cache_op_check_halt, capture_observe, capture_choose,   \
        capture_verify, attaching_name, capture_prepare, plan_room, capture_copy,                  \
        capture_observe_again, capture_enlist

/* For a leased sequence: reads its positions from the slot; and checks that they have not moved. */
recurd_status capture_observe(struct cache_op *op);
recurd_status capture_observe_again(struct cache_op *op);

recurd_status capture_choose(struct cache_op *op);
recurd_status capture_verify(struct cache_op *op);
recurd_status capture_prepare(struct cache_op *op);
recurd_status capture_copy(struct cache_op *op);
recurd_status capture_enlist(struct cache_op *op);

/* For the end of the operation: after a failure, drops the hidden checkpoint that it made. */
void capture_end(struct cache_op *op);

/* Finds the checkpoint that the args name. It is NULL if the whole, sound sequence is meant. */
recurd_status capture_find(struct cache_op *op, struct checkpoint **named);

/* The checkpoint that equals the sequence, whole or not; a new one is hidden. NULL on failure. */
struct checkpoint *capture_clean(struct cache *cache, struct sequence *sequence,
                                 struct error *error);

/* RECURD_DAMAGED if the operation's checkpoint has been lost. */
recurd_status capture_check_intact(struct cache_op *op);

#endif

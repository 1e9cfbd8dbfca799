/*
 * The steps with which an errand comes by a checkpoint: the one that its order names, or one of the
 * sequence as it is. Checkpoint, save and fork all begin so, once they have their turn.
 */
#ifndef CACHE_OPS_CAPTURE_H
#define CACHE_OPS_CAPTURE_H

#include "cache/engine/residency.h"

/*
 * Sets `errand->checkpoint`, which is listed, has been verified, and has the order's tokens and
 * attachments. In a plan, these are the first steps.
 */
#define CAPTURE_STEPS                                                                              \
    errand_await_turn, residence_settle, errand_check_halt, capture_observe, capture_choose,       \
        capture_prepare, capture_copy, capture_observe_again, capture_enlist

/* For a leased sequence: reads its positions from the slot; and checks that they have not moved. */
recurd_status capture_observe(struct errand *errand);
recurd_status capture_observe_again(struct errand *errand);

recurd_status capture_choose(struct errand *errand);
recurd_status capture_prepare(struct errand *errand);
recurd_status capture_copy(struct errand *errand);
recurd_status capture_enlist(struct errand *errand);

/*
 * Finds the checkpoint that the order names. It is NULL if the sequence itself is meant, which is
 * then whole and sound.
 */
recurd_status capture_find(struct errand *errand, struct checkpoint **named);

/* Lists a checkpoint of the sequence as it is, whole or not, unless it has one. Returns it or NULL.
 */
struct checkpoint *capture_mirror(struct cache *cache, struct sequence *sequence,
                                  struct error *error);

/* RECURD_DAMAGED if the errand's checkpoint has been lost. */
recurd_status capture_check_intact(struct errand *errand);

#endif

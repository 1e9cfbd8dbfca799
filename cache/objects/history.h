/*
 * Where a sequence's state is, and how its history ends. None of this copies anything or waits.
 *
 * A sequence leaves its slot by sealing it: the slot itself becomes a snapshot, on which the
 * sequence then stands. Spills, checkpoints, forks and saves all begin so. engine/residency.h later
 * copies that snapshot into a new slot, or takes over its room. Only lack of memory can fail a
 * call.
 */
#ifndef CACHE_OBJECTS_HISTORY_H
#define CACHE_OBJECTS_HISTORY_H

#include "cache/objects/checkpoint.h"

/* `slot` holds its state from now on. */
void history_enter_slot(struct cache *cache, struct sequence *sequence, struct slot slot);

/* Afterwards the sequence is not resident, and stands on a snapshot. */
recurd_status history_seal(struct cache *cache, struct sequence *sequence, struct error *error);

/* To be called after the sequence's pin or lease has changed. */
void history_note_fixed(struct cache *cache, struct sequence *sequence);

/*
 * Ends the history at `last`, or at the start for NULL. A deleted sequence also loses its retired
 * prefixes. Returns whether a save was given up.
 */
bool history_abandon_after(struct cache *cache, struct sequence *sequence,
                           const struct checkpoint *last);

/* Puts the sequence at one of its checkpoints, or at the start, sound and with no other drafts. */
void history_reset(struct cache *cache, struct sequence *sequence, struct checkpoint *checkpoint);

/*
 * A declared checkpoint lies ahead of its sequence, and cannot move until every layer has been
 * copied into it. The sequence has one reference to it, which history_withdraw() hands to its
 * caller. `next` is the one that follows it, or NULL.
 */
void history_declare(struct cache *cache, struct sequence *sequence, struct checkpoint *declared,
                     struct checkpoint *next);
void history_withdraw(struct cache *cache, struct sequence *sequence, struct checkpoint *declared);
void history_abandon_declared(struct cache *cache, struct sequence *sequence,
                              struct checkpoint *declared);
void history_abandon_all_declared(struct cache *cache, struct sequence *sequence);

#endif

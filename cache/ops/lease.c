/*
 * A lease is asked for, granted in its turn, held, and returned. While it is held, the daemon knows
 * the sequence's positions only when it reads them from the slot. If the holder dies instead, the
 * slot cannot be believed, and the sequence goes back to its last checkpoint or is lost.
 */
#include "cache/objects/history.h"
#include "cache/ops/epochs.h"

#include <assert.h>

void lease_ask(struct cache *cache, struct sequence *sequence, uint64_t holder)
{
    assert(sequence->lease.phase == LEASE_NONE);
    sequence->lease = (struct lease){.phase = LEASE_ASKED, .holder = holder};
    LIST_INSERT_HEAD(&cache->leased, sequence, lease.link);
    cache->lease_count++;
    history_note_fixed(cache, sequence);
}

void lease_grant(struct cache *cache, struct sequence *sequence)
{
    assert(sequence->resident);
    sequence->lease.phase = LEASE_HELD;
    sequence_drop_drafts(cache, sequence);
    history_abandon_all_declared(cache, sequence);
}

void lease_cancel(struct cache *cache, struct sequence *sequence)
{
    LIST_REMOVE(sequence, lease.link);
    sequence->lease = (struct lease){0};
    cache->lease_count--;
    history_note_fixed(cache, sequence);
    sequence_touch(cache, sequence);
}

void lease_return(struct sequence *sequence)
{
    sequence->lease.phase = LEASE_RETURNED;
}

/* The slot may hold half of a step, so neither its states nor its positions can be believed. */
static void lose(struct cache *cache, struct sequence *sequence)
{
    for (int32_t layer = 0; layer < sequence->model->layer_count; layer++)
        sequence_set_fault(sequence, layer, RECURD_LOST);
    sequence_set_clean(sequence, NULL);
    if (checkpoint_latest_whole(sequence))
        epochs_fall_back(cache, sequence);
}

void lease_end(struct cache *cache, struct sequence *sequence,
               const struct advance_progress *progress)
{
    lease_cancel(cache, sequence);
    if (!progress) {
        lose(cache, sequence);
        return;
    }
    lease_observe(sequence, progress);
    for (int32_t layer = 0; layer < sequence->model->layer_count; layer++) {
        sequence_promise(sequence, layer, progress[layer].position, 0);
        sequence_count_change(sequence, layer);
    }
    sequence_mark_unsaved(cache, sequence);
}

bool lease_any_of(const struct cache *cache, uint64_t holder)
{
    const struct sequence *sequence = LIST_FIRST(&cache->leased);
    while (sequence && sequence->lease.holder != holder)
        sequence = LIST_NEXT(sequence, lease.link);
    return sequence != NULL;
}

int64_t lease_forfeit_all(struct cache *cache, uint64_t holder)
{
    int64_t lost = 0;
    for (struct sequence *sequence = LIST_FIRST(&cache->leased), *next; sequence; sequence = next) {
        next = LIST_NEXT(sequence, lease.link);
        if (sequence->lease.holder == holder && sequence->lease.phase == LEASE_HELD) {
            lease_end(cache, sequence, NULL);
            lost++;
        }
    }
    return lost;
}

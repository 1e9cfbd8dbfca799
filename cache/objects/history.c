#include "cache/objects/history.h"

#include "cache/objects/ledger.h"

#include <stdlib.h>
#include <string.h>

static void leave_slot(struct cache *cache, struct sequence *sequence)
{
    sequence_enlist(sequence, LINK_SLOT, NULL);
    sequence_enlist(sequence, LINK_CLEAN, sequence->pinned ? &cache->displaced : NULL);
    sequence->resident = false;
    cache->resident_count--;
    cache->resident_bytes -= sequence->slot.extent.bytes;
}

/* Gives up the slot, if it has one. `snapshot` may be NULL. */
static void stand_on(struct cache *cache, struct sequence *sequence, struct snapshot *snapshot)
{
    if (sequence->resident) {
        leave_slot(cache, sequence);
        pool_release(&cache->pool, &sequence->slot);
    }
    if (snapshot) {
        snapshot->standing++;
        snapshot_retain(cache, snapshot);
    }
    if (sequence->backing) {
        sequence->backing->standing--;
        sequence->backing->spilled = NULL;
    }
    snapshot_release(cache, sequence->backing);
    sequence->backing = snapshot;
}

void history_enter_slot(struct cache *cache, struct sequence *sequence, struct slot slot)
{
    /* A snapshot that only this sequence could rewind to should make way before sequences do. */
    const struct checkpoint *clean = sequence->clean_checkpoint;
    if (sequence->backing && clean && !checkpoint_is_indexed(clean) && !clean->inherited &&
        sequence->backing->checkpoint_count == 1)
        snapshot_mark_cold(cache, sequence->backing);
    else if (sequence->backing)
        snapshot_touch(cache, sequence->backing);
    stand_on(cache, sequence, NULL);
    sequence->slot = slot;
    sequence->resident = true;
    cache->resident_count++;
    cache->resident_bytes += slot.extent.bytes;
    sequence_enlist(sequence, LINK_CLEAN,
                    sequence->clean_checkpoint ? &cache->clean_residents : NULL);
    history_note_fixed(cache, sequence);
    sequence_touch(cache, sequence);
}

recurd_status history_seal(struct cache *cache, struct sequence *sequence, struct error *error)
{
    if (sequence->backing)
        return RECURD_OK;
    if (sequence->clean_checkpoint) {
        stand_on(cache, sequence, sequence->clean_checkpoint->snapshot);
        return RECURD_OK;
    }
    struct snapshot *snapshot = snapshot_create(cache, sequence->model, NULL, error);
    if (!snapshot)
        return error->status;
    for (int32_t layer = 0; layer < sequence->model->layer_count; layer++)
        snapshot->positions[layer] = sequence->layers[layer].position;
    snapshot->used = sequence->used;
    snapshot->spilled = sequence;
    snapshot->standing = 1;
    snapshot->blank = !sequence->resident;
    sequence->backing = snapshot;
    if (sequence->resident) {
        leave_slot(cache, sequence);
        snapshot_add_copy(cache, snapshot, (struct place){TIER_DEVICE, sequence->slot});
    }
    return RECURD_OK;
}

void history_note_fixed(struct cache *cache, struct sequence *sequence)
{
    const bool fixed = sequence->pinned || sequence->lease.phase != LEASE_NONE;
    if (fixed != sequence->fixed)
        (fixed ? ledger_add : ledger_subtract)(&cache->ledger.fixed,
                                               ledger_slot_room(cache, sequence->model));
    sequence->fixed = fixed;
    if (sequence->resident)
        sequence_enlist(sequence, LINK_SLOT, fixed ? &cache->fixed_residents : &cache->residents);
    if (fixed && sequence->resident)
        sequence_enlist(sequence, LINK_CLEAN, NULL);
}

bool history_abandon_after(struct cache *cache, struct sequence *sequence,
                           const struct checkpoint *last)
{
    bool had_save = false;
    history_abandon_all_declared(cache, sequence);
    for (struct checkpoint *each;
         (each = TAILQ_LAST(&sequence->checkpoints, checkpoint_list)) != last;) {
        had_save |= each->saved != 0;
        checkpoint_disown(cache, each);
    }
    while (sequence->deleted && !TAILQ_EMPTY(&sequence->retired))
        checkpoint_drop(cache, TAILQ_FIRST(&sequence->retired));
    cache->state_dir.pending_deletes |= sequence->stored;
    return had_save;
}

/* The checkpoint keeps its own drafts, since it may have to be written again. */
static struct state_draft copy_draft(struct state_draft draft)
{
    void *data = draft.tokens > 0 ? malloc(draft.bytes) : NULL;
    if (!data)
        return (struct state_draft){0};
    draft.data = memcpy(data, draft.data, draft.bytes);
    return draft;
}

void history_reset(struct cache *cache, struct sequence *sequence, struct checkpoint *checkpoint)
{
    struct snapshot *snapshot = checkpoint ? checkpoint->snapshot : NULL;
    const struct state_draft *drafts = checkpoint ? checkpoint->drafts : NULL;
    stand_on(cache, sequence, snapshot);
    for (int32_t layer = 0; layer < sequence->model->layer_count; layer++) {
        struct sequence_layer *track = &sequence->layers[layer];
        track->position = track->promised.position = snapshot ? snapshot->positions[layer] : 0;
        sequence_set_fault(sequence, layer, RECURD_OK);
        sequence_set_draft(cache, sequence, layer,
                           drafts ? copy_draft(drafts[layer]) : (struct state_draft){0});
    }
    sequence_set_clean(sequence, checkpoint);
    sequence->drafts_are_clean = drafts != NULL;
    if (snapshot)
        snapshot_touch(cache, snapshot);

    const struct checkpoint *save = checkpoint_latest_save(sequence);
    sequence_mark_saved(sequence);
    sequence->saved_position = save ? save->position : 0;
    if (checkpoint ? checkpoint != save : sequence->stored)
        sequence_mark_unsaved(cache, sequence);
}

void history_declare(struct cache *cache, struct sequence *sequence, struct checkpoint *declared,
                     struct checkpoint *next)
{
    struct snapshot *snapshot = declared->snapshot;
    if (next)
        TAILQ_INSERT_BEFORE(next, declared, link);
    else
        TAILQ_INSERT_TAIL(&sequence->scheduled_checkpoints, declared, link);
    declared->unfilled = snapshot->model->layer_count;
    checkpoint_set_held(cache, declared, true);
    snapshot->busy++;
    snapshot->declared = true;
    cache->declared_on_device += snapshot->in_memory[TIER_DEVICE];
    if (snapshot->in_memory[TIER_DEVICE])
        ledger_add(&cache->ledger.fixed, snapshot_room(cache, snapshot));
}

void history_withdraw(struct cache *cache, struct sequence *sequence, struct checkpoint *declared)
{
    struct snapshot *snapshot = declared->snapshot;
    TAILQ_REMOVE(&sequence->scheduled_checkpoints, declared, link);
    declared->unfilled = 0;
    checkpoint_set_held(cache, declared, false);
    snapshot->busy--;
    snapshot->declared = false;
    cache->declared_on_device -= snapshot->in_memory[TIER_DEVICE];
    if (snapshot->in_memory[TIER_DEVICE])
        ledger_subtract(&cache->ledger.fixed, snapshot_room(cache, snapshot));
}

void history_abandon_declared(struct cache *cache, struct sequence *sequence,
                              struct checkpoint *declared)
{
    history_withdraw(cache, sequence, declared);
    checkpoint_release(cache, declared);
}

void history_abandon_all_declared(struct cache *cache, struct sequence *sequence)
{
    while (!TAILQ_EMPTY(&sequence->scheduled_checkpoints))
        history_abandon_declared(cache, sequence, TAILQ_FIRST(&sequence->scheduled_checkpoints));
}

#include "cache/objects/sequence.h"

#include "cache/objects/checkpoint.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

void sequence_enlist(struct sequence *sequence, enum sequence_link link, struct sequence_list *list)
{
    if (sequence->lists[link])
        TAILQ_REMOVE(sequence->lists[link], sequence, links[link]);
    if (list)
        TAILQ_INSERT_TAIL(list, sequence, links[link]);
    sequence->lists[link] = list;
}

void sequence_touch(struct cache *cache, struct sequence *sequence)
{
    sequence->used = ++cache->uses;
    sequence->used_ms = cache->now_ms;
    sequence_enlist(sequence, LINK_USE, sequence->lists[LINK_USE]);
    sequence_enlist(sequence, LINK_SLOT, sequence->lists[LINK_SLOT]);
}

void sequence_mark_unsaved(struct cache *cache, struct sequence *sequence)
{
    const struct cache_config *config = &cache->config;
    if (!config->has_state_dir ||
        !(config->auto_save || config->save_tokens || config->save_interval_ms))
        return;
    sequence->written_ms = cache->now_ms;
    sequence_enlist(sequence, LINK_WRITE, &cache->by_write);
    if (sequence->lists[LINK_SAVE])
        return;
    sequence->unsaved_since_ms = cache->now_ms;
    sequence_enlist(sequence, LINK_SAVE, &cache->unsaved);
}

void sequence_mark_saved(struct sequence *sequence)
{
    sequence->saved_position = sequence->layers[0].position;
    sequence_enlist(sequence, LINK_SAVE, NULL);
    sequence_enlist(sequence, LINK_WRITE, NULL);
}

void sequence_set_clean(struct sequence *sequence, struct checkpoint *checkpoint)
{
    sequence->clean_checkpoint = checkpoint;
    sequence->drafts_are_clean = false;
    if (sequence->resident)
        sequence_enlist(sequence, LINK_CLEAN, NULL);
}

recurd_status sequence_check_epoch(const struct sequence *sequence, uint64_t epoch,
                                   struct error *error)
{
    if (epoch != 0 && epoch != sequence->epoch)
        return error_set(error, RECURD_STALE,
                         "sequence \"%.128s\" has another epoch: it was created anew, rewound or "
                         "recovered since the caller opened it; open it again",
                         sequence->id);
    return RECURD_OK;
}

recurd_status sequence_check_model(const struct sequence *sequence, const struct model *model,
                                   struct error *error)
{
    if (sequence->model != model)
        return error_set(error, RECURD_CONFLICT,
                         "sequence \"%.128s\" belongs to model \"%.128s\", not \"%.128s\"",
                         sequence->id, sequence->model->name, model->name);
    return RECURD_OK;
}

recurd_status sequence_check_unleased(const struct sequence *sequence, struct error *error)
{
    if (sequence->lease.phase != LEASE_NONE)
        return error_set(error, RECURD_LEASED,
                         "sequence \"%.128s\" is leased to an attached caller; end the lease first",
                         sequence->id);
    return RECURD_OK;
}

recurd_status sequence_check_layer_sound(const struct sequence *sequence, int32_t layer,
                                         struct error *error)
{
    const recurd_status fault = sequence->layers[layer].fault;
    if (fault == RECURD_LOST)
        return error_set(error, fault,
                         "sequence \"%.128s\" is lost: the caller that leased it ended without "
                         "giving it back, or its file was damaged; rewind it, set the state of "
                         "layer %d, or delete the sequence",
                         sequence->id, layer);
    if (fault)
        return error_set(error, fault,
                         "sequence \"%.128s\" is poisoned: the state of layer %d turned non-finite "
                         "or was lost; rewind it, set that state, or delete the sequence",
                         sequence->id, layer);
    return RECURD_OK;
}

recurd_status sequence_check_sound(const struct sequence *sequence, struct error *error)
{
    if (sequence->faulty_layers == 0)
        return RECURD_OK;
    int32_t layer = 0;
    while (!sequence->layers[layer].fault)
        layer++;
    return sequence_check_layer_sound(sequence, layer, error);
}

recurd_status sequence_check_claim(const struct sequence *sequence, int32_t layer,
                                   const struct claim *claim, struct error *error)
{
    const struct promise *promised = &sequence->layers[layer].promised;
    if (claim->epoch == 0 || !claim->changes.present)
        return error_set(error, RECURD_INVALID,
                         "a change to sequence \"%.128s\" needs the epoch and the changes that "
                         "open reported",
                         sequence->id);
    if (sequence_check_epoch(sequence, claim->epoch, error) ||
        sequence_check_unleased(sequence, error))
        return error->status;

    if (claim->changes.value != promised->changes)
        error_set(error, RECURD_STALE, "the request follows %" PRId64 " changes",
                  claim->changes.value);
    else if (claim->position.present && claim->position.value != promised->position)
        error_set(error, RECURD_STALE, "the request expects position %" PRId64,
                  claim->position.value);
    else if (claim->chained && claim->tag != promised->tag)
        error_set(error, RECURD_STALE, "the request follows one of its own that was not applied");
    else
        return RECURD_OK;
    return error_wrap(error,
                      "stale position: layer %d of sequence \"%.128s\" is at position %" PRId64
                      " after %" PRId64 " changes",
                      layer, sequence->id, promised->position, promised->changes);
}

recurd_status sequence_check_whole_claim(const struct sequence *sequence, const struct claim *claim,
                                         struct error *error)
{
    int64_t changes = 0;
    for (int32_t layer = 0; layer < sequence->model->layer_count; layer++)
        changes += sequence->layers[layer].promised.changes;
    const int64_t position = sequence->layers[0].promised.position;
    if (sequence_check_epoch(sequence, claim->epoch, error))
        return error->status;
    if ((claim->changes.present && claim->changes.value != changes) ||
        (claim->position.present && claim->position.value != position))
        return error_set(error, RECURD_STALE,
                         "stale position: sequence \"%.128s\" is at position %" PRId64
                         " after %" PRId64 " changes, which is not what the request follows",
                         sequence->id, position, changes);
    return RECURD_OK;
}

recurd_status sequence_check_level(const struct sequence *sequence, struct error *error)
{
    const struct sequence_layer *layers = sequence->layers;
    for (int32_t layer = 1; layer < sequence->model->layer_count; layer++)
        if (layers[layer].position != layers[0].position)
            return error_set(error, RECURD_NOT_WHOLE,
                             "sequence \"%.128s\" is not whole: layer 0 is at position %" PRId64
                             ", but layer %d at %" PRId64 "; advance every layer first",
                             sequence->id, layers[0].position, layer, layers[layer].position);
    return RECURD_OK;
}

bool sequence_will_be_whole(const struct sequence *sequence)
{
    for (int32_t layer = sequence->model->layer_count - 1; layer > 0; layer--)
        if (sequence->layers[layer].promised.position != sequence->layers[0].promised.position)
            return false;
    return sequence->drafted_layers == 0 && sequence->faulty_layers == 0;
}

recurd_status sequence_check_halt(const struct sequence *sequence, struct error *error)
{
    if (sequence->halt == RECURD_OK)
        return RECURD_OK;
    return error_set(error, sequence->halt, "%s",
                     sequence->halt_message ? sequence->halt_message : "its state cannot be had");
}

void sequence_halt(struct sequence *sequence, const struct error *cause)
{
    if (sequence->tickets_out == 0 || sequence->halt)
        return;
    sequence->halt = cause->status;
    sequence->halt_message = strdup(cause->message);
}

struct receipt *sequence_find_receipt(const struct sequence *sequence, int32_t layer,
                                      const struct claim *claim, uint64_t digest)
{
    const struct sequence_layer *track = &sequence->layers[layer];
    if (claim->epoch != sequence->epoch || claim->changes.value >= track->promised.changes)
        return NULL;
    struct receipt *receipt = track->receipts[claim->changes.value % SEQUENCE_RECEIPTS];
    return receipt && receipt->digest == digest ? receipt : NULL;
}

struct promise sequence_promise(struct sequence *sequence, int32_t layer, int64_t position,
                                uint64_t tag)
{
    struct promise *promised = &sequence->layers[layer].promised;
    const struct promise before = *promised;
    *promised = (struct promise){position, before.changes + 1, tag};
    return before;
}

recurd_status sequence_check_position(const struct sequence *sequence, int32_t layer,
                                      int64_t tokens, struct error *error)
{
    const int64_t position = sequence->layers[layer].promised.position;
    if (tokens >= SEQUENCE_POSITION_LIMIT - position)
        return error_set(error, RECURD_INVALID,
                         "layer %d of sequence \"%.128s\" is at position %" PRId64
                         ", and a position must stay below 2^62; set a lower one",
                         layer, sequence->id, position);
    return RECURD_OK;
}

bool sequence_list_once(struct sequence *sequence, int32_t layer, uint64_t serial)
{
    const bool first = sequence->layers[layer].listed_in != serial;
    sequence->layers[layer].listed_in = serial;
    return first;
}

void sequence_swap_draft(struct cache *cache, struct sequence *sequence, int32_t layer,
                         struct change *change)
{
    struct sequence_layer *track = &sequence->layers[layer];
    const struct change given = *change;
    change->drafted_at = track->drafted_at;
    change->draft = sequence_take_draft(cache, sequence, layer);
    sequence_set_draft(cache, sequence, layer, given.draft);
    track->drafted_at = given.drafted_at;
}

void sequence_withdraw_change(struct cache *cache, struct sequence *sequence, int32_t layer,
                              struct change *change)
{
    struct sequence_layer *track = &sequence->layers[layer];
    track->promised.changes--;
    if (change->before.changes == track->changes)
        track->promised.tag = change->before.tag;
    if (track->drafted_at > track->changes)
        sequence_set_draft(cache, sequence, layer, (struct state_draft){0});
    /* After a fall back to a checkpoint, the draft is of a history that was abandoned. */
    if (change->draft.tokens > 0 && change->drafted_at <= track->changes &&
        sequence->halt != RECURD_DAMAGED)
        sequence_swap_draft(cache, sequence, layer, change);
}

void sequence_keep_receipt(struct sequence *sequence, int32_t layer, int64_t changes,
                           struct receipt *receipt)
{
    struct receipt **place = &sequence->layers[layer].receipts[changes % SEQUENCE_RECEIPTS];
    receipt_retain(receipt);
    receipt_release(*place);
    *place = receipt;
}

uint64_t sequence_take_ticket(struct sequence *sequence, int32_t layer)
{
    sequence->tickets_out++;
    return sequence->layers[layer].next_ticket++;
}

void sequence_set_fault(struct sequence *sequence, int32_t layer, recurd_status fault)
{
    sequence->faulty_layers += (fault != RECURD_OK) - (sequence->layers[layer].fault != RECURD_OK);
    sequence->layers[layer].fault = fault;
}

/* Once its drafts change, the sequence equals the checkpoint that they were made on, if any. */
static void leave_drafted_checkpoint(struct sequence *sequence)
{
    const struct snapshot *snapshot = sequence->clean_checkpoint->snapshot;
    struct checkpoint *before = CHECKPOINT_PREVIOUS(sequence->clean_checkpoint);
    sequence_set_clean(sequence,
                       before && before->whole && before->snapshot == snapshot ? before : NULL);
}

struct state_draft sequence_take_draft(struct cache *cache, struct sequence *sequence,
                                       int32_t layer)
{
    const struct state_draft draft = sequence->layers[layer].draft;
    sequence->layers[layer].draft = (struct state_draft){0};
    sequence->layers[layer].drafted_at = 0;
    sequence->drafted_layers -= draft.tokens > 0;
    cache->ledger.draft_bytes -= draft.bytes;
    if (draft.tokens > 0 && sequence->drafts_are_clean)
        leave_drafted_checkpoint(sequence);
    return draft;
}

void sequence_set_draft(struct cache *cache, struct sequence *sequence, int32_t layer,
                        struct state_draft draft)
{
    free((void *)sequence_take_draft(cache, sequence, layer).data);
    sequence->layers[layer].draft = draft;
    sequence->drafted_layers += draft.tokens > 0;
    cache->ledger.draft_bytes += draft.bytes;
    if (draft.tokens > 0 && sequence->drafts_are_clean)
        leave_drafted_checkpoint(sequence);
}

void sequence_drop_drafts(struct cache *cache, struct sequence *sequence)
{
    for (int32_t layer = 0; layer < sequence->model->layer_count; layer++)
        sequence_set_draft(cache, sequence, layer, (struct state_draft){0});
}

void lease_observe(struct sequence *sequence, const struct advance_progress *progress)
{
    for (int32_t layer = 0; layer < sequence->model->layer_count; layer++) {
        struct sequence_layer *track = &sequence->layers[layer];
        if (track->position != progress[layer].position || progress[layer].non_finite)
            sequence_set_clean(sequence, NULL);
        track->position = track->promised.position = progress[layer].position;
        if (progress[layer].non_finite)
            sequence_set_fault(sequence, layer, RECURD_POISONED);
    }
}

enum tier sequence_tier(const struct sequence *sequence)
{
    if (sequence->resident)
        return TIER_DEVICE;
    return sequence->backing ? snapshot_tier(sequence->backing, TIER_DEVICE) : TIER_NONE;
}

struct standing sequence_standing(const struct sequence *sequence, int32_t layer)
{
    const struct sequence_layer *track = &sequence->layers[layer];
    return (struct standing){track->fault ? error_status_name(track->fault) : NULL, track->position,
                             track->changes, track->draft.tokens};
}

#include "cache/ops/capture.h"

#include "cache/engine/copy.h"
#include "cache/objects/history.h"
#include "cache/ops/scheduled_checkpoint.h"

#include <inttypes.h>
#include <stdlib.h>

static const char *slot_of(const struct cache_op *op)
{
    return op->cache->pool.base + op->sequence->slot.extent.offset;
}

/* If the lease's holder has died since, the sequence is lost, and its slot means nothing. */
static bool reads_slot(const struct cache_op *op)
{
    const enum lease_phase phase = op->sequence->lease.phase;
    return op->leased && (phase == LEASE_HELD || phase == LEASE_RETURNED);
}

static recurd_status read_progress(struct cache_op *op, void (*on_complete)(struct cache_op *op))
{
    const size_t bytes = (size_t)op->sequence->model->layer_count * sizeof *op->progress;
    if (!op->progress)
        op->progress = malloc(bytes);
    if (!op->progress)
        return error_set(&op->error, RECURD_NO_MEMORY, "no memory for the positions");
    return copy_spans(op, (struct io_request){.on_complete = on_complete,
                                              .spans = {{op->progress, slot_of(op), bytes}}});
}

static void take_in_progress(struct cache_op *op)
{
    if (op->error.status == RECURD_OK && reads_slot(op))
        lease_observe(op->sequence, op->progress);
}

recurd_status capture_observe(struct cache_op *op)
{
    return reads_slot(op) ? read_progress(op, take_in_progress) : RECURD_OK;
}

static void compare_progress(struct cache_op *op)
{
    const struct sequence *sequence = op->sequence;
    if (op->error.status || sequence_check_sound(sequence, &op->error))
        return;
    for (int32_t layer = 0; layer < sequence->model->layer_count; layer++)
        if (op->progress[layer].position != op->result.position)
            error_set(&op->error, RECURD_NOT_WHOLE,
                      "sequence \"%.128s\" was advanced while it was copied; wait for its stream "
                      "first",
                      sequence->id);
}

recurd_status capture_observe_again(struct cache_op *op)
{
    return op->leased && !op->checkpoint ? read_progress(op, compare_progress) : RECURD_OK;
}

static recurd_status check_whole(struct cache_op *op)
{
    const struct sequence *sequence = op->sequence;
    if (sequence_check_sound(sequence, &op->error))
        return op->error.status;
    if (op->drafted)
        return error_set(&op->error, RECURD_NOT_WHOLE,
                         "sequence \"%.128s\" is not whole: a draft is pending; commit it first",
                         sequence->id);
    return sequence_check_level(sequence, &op->error);
}

recurd_status capture_find(struct cache_op *op, struct checkpoint **named)
{
    const struct sequence *sequence = op->sequence;
    const struct wire_optional at = op->args.at;
    *named = at.present ? checkpoint_at(sequence, at.value) : NULL;
    op->result.position = *named ? at.value : sequence->layers[0].position;
    if (*named)
        return RECURD_OK;
    if (!at.present || at.value == sequence->layers[0].position)
        return check_whole(op);
    const struct checkpoint *declared = TAILQ_FIRST(&sequence->scheduled_checkpoints);
    while (declared && declared->position != at.value)
        declared = TAILQ_NEXT(declared, link);
    if (declared)
        return error_set(&op->error, RECURD_NOT_WHOLE,
                         "the checkpoint at position %" PRId64 " of sequence \"%.128s\" is "
                         "declared, but not every layer has reached it",
                         at.value, sequence->id);
    return error_set(&op->error, RECURD_NOT_FOUND,
                     "sequence \"%.128s\" has no checkpoint at position %" PRId64, sequence->id,
                     at.value);
}

struct checkpoint *capture_clean(struct cache *cache, struct sequence *sequence,
                                 struct error *error)
{
    if (sequence->clean_checkpoint || history_seal(cache, sequence, error))
        return sequence->clean_checkpoint;
    struct snapshot *snapshot = sequence->backing;
    struct checkpoint *made = checkpoint_create(cache, snapshot, NULL, error);
    if (!made)
        return NULL;
    const struct disk_file *spill =
        snapshot->spilled == sequence ? LIST_FIRST(&snapshot->files) : NULL;
    if (spill) { /* its header names this sequence, so it can become the checkpoint's file */
        made->serial = spill->serial;
        made->edition = spill->edition;
    }
    made->kind = CHECKPOINT_HIDDEN;
    sequence_set_clean(sequence, made);
    checkpoint_list(cache, made, sequence);
    checkpoint_release(cache, made);
    return sequence->clean_checkpoint;
}

static bool lies_ahead(const struct cache_op *op)
{
    const struct sequence *sequence = op->sequence;
    for (int32_t layer = 0; layer < sequence->model->layer_count; layer++)
        if (sequence->layers[layer].position >= op->args.at.value)
            return false;
    return op->args.at.present && !op->branch;
}

static recurd_status check_token_count(struct cache_op *op, int64_t position)
{
    const struct prompt *tokens = op->args.tokens;
    if (!tokens || (int64_t)tokens->count == position)
        return RECURD_OK;
    return error_set(&op->error, RECURD_INVALID,
                     "there are %zu token ids, but the checkpoint is at position %" PRId64
                     "; give all the ids up to there",
                     tokens->count, position);
}

static recurd_status check_sharing(struct cache_op *op, const struct checkpoint *old)
{
    if (op->args.share && !op->args.tokens && !(old && old->tokens))
        return error_set(&op->error, RECURD_INVALID,
                         "only a checkpoint with tokens can be shared or published");
    return RECURD_OK;
}

static recurd_status turn_to_declaring(struct cache_op *op)
{
    if (op->role)
        return error_set(&op->error, RECURD_INVALID,
                         "position %" PRId64 " lies ahead of sequence \"%.128s\"; declare a "
                         "checkpoint there, and save it once every layer has passed",
                         op->args.at.value, op->sequence->id);
    if (hold_last_page(op->hold))
        return error_set(&op->error, RECURD_INVALID,
                         "position %" PRId64 " lies ahead of sequence \"%.128s\"; give the "
                         "checkpoint its pages once every layer has passed",
                         op->args.at.value, op->sequence->id);
    if (sequence_check_sound(op->sequence, &op->error) ||
        check_token_count(op, op->args.at.value) || check_sharing(op, NULL))
        return op->error.status;
    return cache_op_turn_to(op, scheduled_checkpoint_steps);
}

recurd_status capture_choose(struct cache_op *op)
{
    struct sequence *sequence = op->sequence;
    struct checkpoint *old = NULL;
    if (lies_ahead(op))
        return turn_to_declaring(op);
    if (capture_find(op, &old) || check_token_count(op, op->result.position) ||
        (op->hold && hold_link_pages(op->cache, op->hold, &op->error)))
        return op->error.status;
    if (!old && sequence->clean_checkpoint && !sequence->clean_checkpoint->whole)
        sequence_set_clean(sequence, NULL);
    old = old ? old : sequence->clean_checkpoint;
    if (check_sharing(op, old))
        return op->error.status;
    if (old && old->saving && !op->branch)
        return CACHE_WAIT;
    if (!old && !op->leased && !(old = capture_clean(op->cache, sequence, &op->error)))
        return op->error.status;
    cache_op_set_checkpoint(op, old);
    return RECURD_OK;
}

recurd_status capture_check_intact(struct cache_op *op)
{
    if (op->checkpoint->listed && !snapshot_is_lost(op->snapshot))
        return RECURD_OK;
    return error_set(&op->error, RECURD_DAMAGED,
                     "the file of the checkpoint at position %" PRId64
                     " was damaged, and is set aside",
                     op->checkpoint->position);
}

recurd_status capture_verify(struct cache_op *op)
{
    if (!op->checkpoint)
        return RECURD_OK;
    const recurd_status status = residency_verify(op, op->snapshot);
    return status ? status : capture_check_intact(op);
}

/* Pages belong to their tokens, so other tokens end them. */
static struct snapshot *last_page(const struct cache_op *op)
{
    const struct prompt *tokens = op->args.tokens;
    if (hold_last_page(op->hold) || !op->checkpoint || !op->snapshot->below)
        return hold_last_page(op->hold);
    return !tokens || prompt_equal(tokens, op->checkpoint->tokens) ? op->snapshot->below : NULL;
}

/* With no copy yet; or NULL. What the args do not give is as the checkpoint has it. */
static struct snapshot *describe_successor(struct cache_op *op, struct snapshot *last)
{
    struct cache *cache = op->cache;
    struct model *model = op->sequence->model;
    const bool attaches = !op->checkpoint || op->args.attachments.count > 0;
    struct snapshot *snapshot = snapshot_create(
        cache, model, attaches ? &op->args.attachments : &op->snapshot->attachments, &op->error);
    if (!snapshot)
        return NULL;
    for (int32_t layer = 0; layer < model->layer_count; layer++)
        snapshot->positions[layer] = op->result.position;
    for (size_t i = 0; !attaches && snapshot->attached && i < snapshot->attachments.count; i++)
        if (op->snapshot->attached[i])
            snapshot->attached[i] = snapshot_retain(cache, op->snapshot->attached[i]);
    if ((attaches && page_attach(cache, snapshot, true, &op->error)) ||
        (last && page_give(cache, snapshot,
                           hold_last_page(op->hold) ? &op->hold->paging : &op->snapshot->paging,
                           last, &op->error))) {
        snapshot_release(cache, snapshot);
        return NULL;
    }
    return snapshot;
}

/* Makes the successor, unless the checkpoint has all that the args give. */
recurd_status capture_prepare(struct cache_op *op)
{
    struct cache *cache = op->cache;
    const struct cache_args *args = &op->args;
    const struct checkpoint *old = op->checkpoint;
    struct snapshot *last = last_page(op);
    const bool same_snapshot = old && args->attachments.count == 0 && last == op->snapshot->below;
    if (same_snapshot && (old->shared || !args->share) &&
        (!args->tokens || prompt_equal(args->tokens, old->tokens)))
        return RECURD_OK;

    struct snapshot *snapshot =
        same_snapshot ? snapshot_retain(cache, op->snapshot) : describe_successor(op, last);
    if (!snapshot)
        return op->error.status;
    struct prompt *tokens =
        checkpoint_share_tokens(op->sequence, args->tokens || !old ? args->tokens : old->tokens);
    op->successor = checkpoint_create(cache, snapshot, tokens, &op->error);
    prompt_release(tokens);
    snapshot_release(cache, snapshot);
    if (!op->successor)
        return op->error.status;
    op->successor->serial = old ? old->serial : op->successor->serial;
    op->successor->shared =
        args->share || (old && old->shared && prompt_equal(op->successor->tokens, old->tokens));
    return RECURD_OK;
}

recurd_status capture_copy(struct cache_op *op)
{
    struct snapshot *source = op->snapshot;
    struct snapshot *snapshot = op->successor ? op->successor->snapshot : source;
    if (snapshot == source)
        return RECURD_OK;
    const recurd_status status = attaching_fill(op, snapshot, op->args.data);
    if (status)
        return status;
    const size_t given_bytes = snapshot->attached ? 0 : op->args.attachments.bytes;
    return residency_assemble(op, op->successor,
                              (struct io_request){.source = source,
                                                  .reads_slot = !source,
                                                  .spans = {{NULL, source ? NULL : slot_of(op),
                                                             snapshot->bytes - given_bytes},
                                                            {NULL, op->args.data, given_bytes}}});
}

/* A save that is replaced stands until its successor has been saved too. */
static void replace(struct cache *cache, struct checkpoint *old)
{
    checkpoint_unindex(cache, old);
    if (!old->owner)
        return;
    if (old->saved == FILE_AUTO)
        old->kind = CHECKPOINT_HIDDEN;
    else if (!old->saved)
        checkpoint_drop(cache, old);
}

recurd_status capture_enlist(struct cache_op *op)
{
    struct cache *cache = op->cache;
    struct sequence *sequence = op->sequence;
    struct checkpoint *old = op->checkpoint;
    struct checkpoint *successor = op->successor;
    if (!successor) {
        if (capture_check_intact(op))
            return op->error.status;
        checkpoint_reveal(cache, old);
        return RECURD_OK;
    }
    if (snapshot_is_lost(successor->snapshot) || !page_all_there(successor->snapshot))
        return error_set(&op->error, RECURD_DAMAGED, "the checkpoint's file was damaged");
    checkpoint_list(cache, successor, sequence);
    if (!old || sequence->clean_checkpoint == old)
        sequence_set_clean(sequence, successor);
    if (old)
        replace(cache, old);
    checkpoint_index(cache, successor);
    cache_op_set_checkpoint(op, successor);
    return RECURD_OK;
}

/* The sequence can then take over the snapshot's room again, as if it had never been sealed. */
void capture_end(struct cache_op *op)
{
    struct checkpoint *made = op->checkpoint;
    if (op->error.status && made && made->listed && made->kind == CHECKPOINT_HIDDEN &&
        !made->saved && !made->saving)
        checkpoint_drop(op->cache, made);
}

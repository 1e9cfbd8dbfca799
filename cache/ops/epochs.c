/*
 * The operations that put a sequence at a checkpoint: fork, rewind, look-up and import. Each picks
 * its target, has the ledger agree to the attachments there, moves, and then waits until the saves
 * that it abandoned cannot come back. A target whose file is damaged gives way to the next best.
 */
#include "cache/ops/epochs.h"

#include "cache/engine/sweep.h"
#include "cache/objects/history.h"
#include "cache/objects/ledger.h"
#include "cache/ops/capture.h"

/* Appends a checkpoint of the same snapshot to the branch's history. Returns it, or NULL. */
static struct checkpoint *inherit(struct cache_op *op, const struct checkpoint *checkpoint)
{
    struct checkpoint *copy =
        checkpoint_create(op->cache, checkpoint->snapshot, checkpoint->tokens, &op->error);
    if (!copy)
        return NULL;
    copy->inherited = true;
    checkpoint_list(op->cache, copy, op->branch);
    copy->references--;
    return copy;
}

static recurd_status branch_off(struct cache_op *op)
{
    struct cache *cache = op->cache;
    const struct checkpoint *point = op->checkpoint;
    struct checkpoint *latest = NULL;
    const struct checkpoint *each = TAILQ_FIRST(&op->sequence->checkpoints);
    for (const struct checkpoint *end = TAILQ_NEXT(point, link); each != end;
         each = TAILQ_NEXT(each, link))
        if (checkpoint_is_visible(each) && !(latest = inherit(op, each)))
            return op->error.status;
    history_reset(cache, op->branch, latest);
    sequence_touch(cache, op->sequence);
    return RECURD_OK;
}

static void end_fork(struct cache_op *op)
{
    capture_end(op);
    cache_op_delete_if_failed(op, op->branch);
}

recurd_status cache_fork(struct cache *cache, struct sequence *sequence, struct sequence *branch,
                         const struct cache_args *args, struct error *error)
{
    static cache_op_step_fn *const steps[] = {CAPTURE_STEPS, branch_off, NULL};
    static const struct cache_op_plan plan = {steps, end_fork, true};
    struct cache_op *op = cache_op_start(cache, &plan, sequence, args, error);
    if (!op) {
        cache_delete(cache, branch);
        return error->status;
    }
    cache_op_add_branch(op, branch);
    return RECURD_OK;
}

/* Moves to the operation's checkpoint, which is NULL for the start, and forgets what came after. */
static recurd_status move_there(struct cache_op *op)
{
    struct cache *cache = op->cache;
    struct sequence *sequence = op->sequence;
    struct checkpoint *target = op->checkpoint;
    const bool own = target && target->owner == sequence;
    if (target && !own) {
        target = checkpoint_create(cache, op->snapshot, target->tokens, &op->error);
        if (!target)
            return op->error.status;
        target->inherited = op->checkpoint->listed;
    }
    const bool had_hold = sequence->held != NULL;
    const bool had_save = history_abandon_after(cache, sequence, own ? target : NULL);
    if (target && !own)
        checkpoint_list(cache, target, sequence);
    if (target && !own && !target->inherited)
        checkpoint_index(cache, target);
    if (own && had_hold && !sequence->held)
        checkpoint_hold(cache, target);
    history_reset(cache, sequence, target);
    if (had_save && cache->config.auto_save && sequence->lists[LINK_SAVE])
        sequence_enlist(sequence, LINK_SAVE, &cache->overdue); /* a crash would now cost it all */
    op->result.position = target ? target->position : 0;
    if (!own)
        checkpoint_release(cache, target);
    return RECURD_OK;
}

static recurd_status make_durable(struct cache_op *op)
{
    return op->sequence->stored ? sweep_pending_deletes(op) : RECURD_OK;
}

static cache_op_step_fn *const moving_steps[] = {move_there, make_durable, NULL};

static void end_epoch(struct cache_op *op)
{
    struct sequence *sequence = op->sequence;
    for (int32_t layer = 0; !op->created && layer < sequence->model->layer_count; layer++)
        sequence_count_change(sequence, layer);
    history_abandon_all_declared(op->cache, sequence); /* even if nothing moved */
    if (op->created)
        cache_op_delete_if_failed(op, sequence);
    sequence_touch(op->cache, sequence);
}

/* What the ledger gets back when the sequence abandons its latest checkpoint. */
static struct room room_left_behind(const struct sequence *sequence)
{
    const struct snapshot *backing = sequence->backing;
    if (backing && backing->standing == 1 && backing->holds + backing->asked_saves == 0) {
        struct room room = snapshot_own_pages_claim(backing);
        ledger_add(&room, backing->claim);
        return room;
    }
    return checkpoint_held_room(sequence);
}

/*
 * The epoch changes at once, so that no request from before can follow. And it counts as a change,
 * so that none can follow that was told the new epoch by an `open` which came before.
 */
static struct cache_op *start_epoch(struct cache *cache, cache_op_step_fn *const *steps,
                                    struct sequence *sequence, bool created, struct room wanted,
                                    const struct cache_args *args, struct error *error)
{
    static const struct cache_op_plan plan = {NULL, end_epoch, true};
    uint64_t epoch = 0;
    struct cache_op *op = NULL;
    if (!sequence_check_unleased(sequence, error) &&
        !ledger_check(cache, sequence->model, wanted, room_left_behind(sequence), error) &&
        !cache_draw_bits(&epoch, error))
        op = cache_op_start(cache, &plan, sequence, args, error);
    if (!op) {
        if (created)
            cache_delete(cache, sequence);
        return NULL;
    }
    cache_op_turn_to(op, steps);
    op->claim = wanted;
    ledger_add(&cache->ledger.promised, wanted);
    op->created = created;
    op->result.position = -1;
    sequence->epoch = epoch;
    for (int32_t layer = 0; !created && layer < sequence->model->layer_count; layer++)
        sequence_promise(sequence, layer, sequence->layers[layer].promised.position, 0);
    return op;
}

enum {
    LATEST_WHOLE = -1 /* as a position: the latest checkpoint, even a hidden one */
};

/* A target that turns out to be damaged is dropped, and the one before it is tried. */
static recurd_status find_target(struct cache_op *op, int64_t position)
{
    do {
        cache_op_set_checkpoint(op, position == LATEST_WHOLE
                                        ? checkpoint_latest_whole(op->sequence)
                                        : checkpoint_before(op->sequence, position));
        const recurd_status status = op->snapshot ? residency_verify(op, op->snapshot) : RECURD_OK;
        if (status)
            return status;
    } while (op->snapshot && !op->checkpoint->listed);
    return RECURD_OK;
}

static recurd_status choose_rewind(struct cache_op *op)
{
    struct sequence *sequence = op->sequence;
    const int64_t position = sequence->layers[0].position;
    const struct checkpoint *target = checkpoint_before(sequence, op->args.at.value);
    struct error ignored;
    if (position > op->args.at.value || (target && target->position >= position) ||
        sequence->faulty_layers > 0 || sequence_check_level(sequence, &ignored)) {
        const recurd_status status = find_target(op, op->args.at.value);
        return status ? status : cache_op_turn_to(op, moving_steps);
    }
    sequence_drop_drafts(op->cache, sequence);
    op->result.position = position;
    return RECURD_OK;
}

recurd_status cache_rewind(struct cache *cache, struct sequence *sequence,
                           const struct cache_args *args, struct error *error)
{
    static cache_op_step_fn *const steps[] = {cache_op_await_turn, cache_op_await_saves,
                                              residency_settle, choose_rewind, NULL};
    const struct checkpoint *target = checkpoint_before(sequence, args->at.value);
    const struct room wanted =
        target ? snapshot_standing_room(cache, target->snapshot) : (struct room){0};
    return cache_op_started(start_epoch(cache, steps, sequence, false, wanted, args, error), error);
}

static recurd_status choose_last(struct cache_op *op)
{
    const recurd_status status = find_target(op, LATEST_WHOLE);
    return status || !op->checkpoint ? status : cache_op_turn_to(op, moving_steps);
}

void epochs_fall_back(struct cache *cache, struct sequence *sequence)
{
    static cache_op_step_fn *const steps[] = {cache_op_await_turn, cache_op_await_saves,
                                              choose_last, NULL};
    struct error error;
    start_epoch(cache, steps, sequence, false, (struct room){0}, NULL, &error);
}

/*
 * A prompt that is asked for is likely to be asked for again, so it is brought into memory. A hit
 * whose attachments and pages cannot be promised room counts as a miss.
 */
static recurd_status choose_prefix(struct cache_op *op)
{
    struct cache *cache = op->cache;
    while (!op->checkpoint || !op->checkpoint->listed) {
        struct checkpoint *found = checkpoint_match(cache, op->sequence->model, op->args.tokens);
        cache_op_release_room(op);
        if (found && cache_op_claim(op, snapshot_standing_room(cache, found->snapshot),
                                    room_left_behind(op->sequence)))
            found = NULL;
        cache_op_set_checkpoint(op, found);
        op->result.tier = op->snapshot ? snapshot_tier(op->snapshot, TIER_DEVICE) : TIER_NONE;
        if (!op->snapshot) {
            cache->counters.prefix_misses++;
            return cache_op_turn_to(op, moving_steps);
        }
    }
    recurd_status status = residency_raise(op, op->snapshot, EFFORT_EVICT);
    if (status == RECURD_FULL)
        status = residency_verify(op, op->snapshot);
    if (status)
        return status;
    cache->counters.prefix_hits++;
    cache->counters.prefix_tokens += op->checkpoint->position;
    return cache_op_turn_to(op, moving_steps);
}

recurd_status cache_look_up(struct cache *cache, struct sequence *sequence, bool created,
                            const struct cache_args *args, struct error *error)
{
    static cache_op_step_fn *const steps[] = {cache_op_await_turn, cache_op_await_saves,
                                              choose_prefix, NULL};
    return cache_op_started(
        start_epoch(cache, steps, sequence, created, (struct room){0}, args, error), error);
}

static recurd_status describe_import(struct cache_op *op)
{
    const struct cache_args *args = &op->args;
    struct model *model = op->sequence->model;
    op->snapshot = snapshot_create(op->cache, model, &args->attachments, &op->error);
    if (!op->snapshot || page_attach(op->cache, op->snapshot, true, &op->error))
        return op->error.status;
    for (int32_t layer = 0; layer < model->layer_count; layer++)
        op->snapshot->positions[layer] = args->positions[layer];
    if (hold_last_page(op->hold) && (hold_link_pages(op->cache, op->hold, &op->error) ||
                                     page_give(op->cache, op->snapshot, &op->hold->paging,
                                               hold_last_page(op->hold), &op->error)))
        return op->error.status;
    op->checkpoint = checkpoint_create(op->cache, op->snapshot, args->tokens, &op->error);
    return op->checkpoint ? RECURD_OK : op->error.status;
}

static recurd_status copy_import(struct cache_op *op)
{
    const struct span all = {NULL, op->args.data, op->snapshot->bytes};
    const recurd_status status = attaching_fill(
        op, op->snapshot, (const char *)op->args.data + op->sequence->model->slot_bytes);
    return status ? status
                  : residency_assemble(op, op->checkpoint, (struct io_request){.spans = {all}});
}

recurd_status cache_import(struct cache *cache, struct sequence *sequence, bool created,
                           const struct cache_args *args, struct error *error)
{
    static cache_op_step_fn *const steps[] = {
        cache_op_await_turn, cache_op_await_saves, attaching_name, describe_import,
        copy_import,         move_there,           make_durable,   NULL};
    const struct model *model = sequence->model;
    const struct attachments *attached = &args->attachments;
    const struct room wanted = attached->bytes == 0
                                   ? (struct room){0}
                                   : ledger_room(cache, model, model->slot_bytes + attached->bytes,
                                                 attachments_header_bytes(attached));
    return cache_op_started(start_epoch(cache, steps, sequence, created, wanted, args, error),
                            error);
}

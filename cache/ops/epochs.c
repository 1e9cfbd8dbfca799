/* The operations that put a sequence at a checkpoint: fork, rewind, look-up and import. */
#include "cache/engine/evict.h"
#include "cache/ops/capture.h"
#include "cache/ops/scheduled_checkpoint.h"

static recurd_status branch_off(struct cache_op *op)
{
    struct cache *cache = op->cache;
    const struct checkpoint *point = op->checkpoint;
    struct checkpoint *latest = NULL;
    const struct checkpoint *each = TAILQ_FIRST(&op->sequence->checkpoints);
    for (const struct checkpoint *end = TAILQ_NEXT(point, link); each != end;
         each = TAILQ_NEXT(each, link))
        if (each->whole && !(latest = checkpoint_inherit(cache, each, op->branch, &op->error)))
            return op->error.status;
    residency_reset(cache, op->branch, latest);
    cache_touch(cache, op->sequence);
    return RECURD_OK;
}

static void end_fork(struct cache_op *op)
{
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

static bool holds_after(const struct sequence *sequence, const struct checkpoint *last)
{
    const struct checkpoint *each =
        last ? TAILQ_NEXT(last, link) : TAILQ_FIRST(&sequence->checkpoints);
    while (each && !each->held)
        each = TAILQ_NEXT(each, link);
    return each != NULL;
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
    const bool held = own && !target->saved && holds_after(sequence, target);
    residency_abandon_after(cache, sequence, own ? target : NULL);
    if (target && !own)
        checkpoint_list(cache, target, sequence);
    if (target && !own && !target->inherited)
        checkpoint_index(cache, target);
    if (held)
        checkpoint_set_held(cache, target, true);
    residency_reset(cache, sequence, target);
    op->result.position = target ? target->position : 0;
    if (!own)
        checkpoint_release(cache, target);
    return RECURD_OK;
}

static recurd_status make_durable(struct cache_op *op)
{
    return op->sequence->stored ? state_dir_sync_pending_deletes(op) : RECURD_OK;
}

static cache_op_step_fn *const moving_steps[] = {move_there, make_durable, NULL};

static void end_epoch(struct cache_op *op)
{
    struct sequence *sequence = op->sequence;
    for (int32_t layer = 0; !op->created && layer < sequence->model->layer_count; layer++)
        sequence->layers[layer].changes++;
    scheduled_checkpoint_abandon_all(op->cache,
                                     sequence); /* even if nothing moved: the future is new */
    if (op->created)
        cache_op_delete_if_failed(op, sequence);
    cache_touch(op->cache, sequence);
    if (sequence->pinned)
        residency_page_in(op->cache, sequence);
}

/*
 * The epoch changes at once, so that no request from before can follow. And it counts as a change,
 * so that none can follow that was told the new epoch by an `open` which came before.
 */
static struct cache_op *start_epoch(struct cache *cache, cache_op_step_fn *const *steps,
                                    struct sequence *sequence, bool created,
                                    const struct cache_args *args, struct error *error)
{
    static const struct cache_op_plan plan = {NULL, end_epoch, true};
    uint64_t epoch = 0;
    struct cache_op *op = NULL;
    if (!sequence_check_unleased(sequence, error) && !cache_draw_bits(&epoch, error))
        op = cache_op_start(cache, &plan, sequence, args, error);
    if (!op) {
        if (created)
            cache_delete(cache, sequence);
        return NULL;
    }
    cache_op_turn_to(op, steps);
    op->created = created;
    op->result.position = -1;
    sequence->epoch = epoch;
    for (int32_t layer = 0; !created && layer < sequence->model->layer_count; layer++)
        sequence_promise(sequence, layer, sequence->layers[layer].promised.position, 0);
    return op;
}

/* A target that turns out to be damaged is dropped, and the one before it is tried. */
static recurd_status find_target(struct cache_op *op, int64_t position)
{
    do {
        cache_op_set_checkpoint(op, checkpoint_before(op->sequence, position));
        const recurd_status status = op->snapshot ? tier_verify(op, op->snapshot) : RECURD_OK;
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
    return cache_op_started(start_epoch(cache, steps, sequence, false, args, error), error);
}

static recurd_status choose_last(struct cache_op *op)
{
    const recurd_status status = find_target(op, INT64_MAX);
    return status || !op->checkpoint ? status : cache_op_turn_to(op, moving_steps);
}

void cache_fall_back(struct cache *cache, struct sequence *sequence)
{
    static cache_op_step_fn *const steps[] = {cache_op_await_turn, cache_op_await_saves,
                                              choose_last, NULL};
    struct error error;
    start_epoch(cache, steps, sequence, false, NULL, &error);
}

/* A prompt that is asked for is likely to be asked for again, so it is brought into memory. */
static recurd_status choose_prefix(struct cache_op *op)
{
    struct cache *cache = op->cache;
    while (!op->checkpoint || !op->checkpoint->listed) {
        cache_op_set_checkpoint(
            op, prefixes_find(&cache->prefixes, op->sequence->model, op->args.tokens));
        op->result.tier = op->snapshot ? snapshot_tier(op->snapshot, TIER_DEVICE) : TIER_NONE;
        if (!op->snapshot) {
            cache->counters.prefix_misses++;
            return cache_op_turn_to(op, moving_steps);
        }
    }
    recurd_status status = tier_load(op, op->snapshot);
    if (status == RECURD_FULL)
        status = tier_verify(op, op->snapshot);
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
    return cache_op_started(start_epoch(cache, steps, sequence, created, args, error), error);
}

static recurd_status describe_import(struct cache_op *op)
{
    const struct cache_args *args = &op->args;
    struct model *model = op->sequence->model;
    op->snapshot = snapshot_create(op->cache, model, &args->attachments, &op->error);
    if (!op->snapshot)
        return op->error.status;
    for (int32_t layer = 0; layer < model->layer_count; layer++)
        op->snapshot->positions[layer] = args->positions[layer];
    op->checkpoint = checkpoint_create(op->cache, op->snapshot, args->tokens, &op->error);
    return op->checkpoint ? RECURD_OK : op->error.status;
}

static recurd_status copy_import(struct cache_op *op)
{
    const struct span all = {NULL, op->args.data, op->snapshot->bytes};
    return tier_assemble(op, op->checkpoint, (struct io_request){.spans = {all}});
}

recurd_status cache_import(struct cache *cache, struct sequence *sequence, bool created,
                           const struct cache_args *args, struct error *error)
{
    static cache_op_step_fn *const steps[] = {cache_op_await_turn,
                                              cache_op_await_saves,
                                              describe_import,
                                              copy_import,
                                              move_there,
                                              make_durable,
                                              NULL};
    return cache_op_started(start_epoch(cache, steps, sequence, created, args, error), error);
}

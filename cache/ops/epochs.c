/* The errands that put a sequence at a checkpoint: fork, rewind, look-up and import. */
#include "cache/engine/evict.h"
#include "cache/ops/capture.h"
#include "cache/ops/scheduled_checkpoint.h"

static recurd_status branch_off(struct errand *errand)
{
    struct cache *cache = errand->cache;
    const struct checkpoint *point = errand->checkpoint;
    struct checkpoint *latest = NULL;
    const struct checkpoint *each = TAILQ_FIRST(&errand->sequence->checkpoints);
    for (const struct checkpoint *end = TAILQ_NEXT(point, link); each != end;
         each = TAILQ_NEXT(each, link))
        if (each->whole &&
            !(latest = checkpoint_inherit(cache, each, errand->branch, &errand->error)))
            return errand->error.status;
    residence_reset(cache, errand->branch, latest);
    cache_touch(cache, errand->sequence);
    return RECURD_OK;
}

static void end_fork(struct errand *errand)
{
    errand_delete_if_failed(errand, errand->branch);
}

recurd_status cache_fork(struct cache *cache, struct sequence *sequence, struct sequence *branch,
                         const struct order *order, struct error *error)
{
    static errand_step_fn *const steps[] = {CAPTURE_STEPS, branch_off, NULL};
    static const struct errand_plan plan = {steps, end_fork, true};
    struct errand *errand = errand_start(cache, &plan, sequence, order, error);
    if (!errand) {
        cache_delete(cache, branch);
        return error->status;
    }
    errand_add_branch(errand, branch);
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

/* Moves to the errand's checkpoint, which is NULL for the start, and forgets what came after. */
static recurd_status move_there(struct errand *errand)
{
    struct cache *cache = errand->cache;
    struct sequence *sequence = errand->sequence;
    struct checkpoint *target = errand->checkpoint;
    const bool own = target && target->owner == sequence;
    if (target && !own) {
        target = checkpoint_create(cache, errand->image, target->tokens, &errand->error);
        if (!target)
            return errand->error.status;
        target->inherited = errand->checkpoint->listed;
    }
    const bool held = own && !target->saved && holds_after(sequence, target);
    residence_abandon_after(cache, sequence, own ? target : NULL);
    if (target && !own)
        checkpoint_list(cache, target, sequence);
    if (target && !own && !target->inherited)
        checkpoint_index(cache, target);
    if (held)
        checkpoint_set_held(cache, target, true);
    residence_reset(cache, sequence, target);
    errand->outcome.position = target ? target->position : 0;
    if (!own)
        checkpoint_release(cache, target);
    return RECURD_OK;
}

static recurd_status make_durable(struct errand *errand)
{
    return errand->sequence->stored ? folder_pay_debt(errand) : RECURD_OK;
}

static errand_step_fn *const moving_steps[] = {move_there, make_durable, NULL};

static void end_epoch(struct errand *errand)
{
    struct sequence *sequence = errand->sequence;
    for (int32_t layer = 0; !errand->created && layer < sequence->model->layer_count; layer++)
        sequence->layers[layer].changes++;
    declaration_abandon_all(errand->cache, sequence); /* even if nothing moved: the future is new */
    if (errand->created)
        errand_delete_if_failed(errand, sequence);
    cache_touch(errand->cache, sequence);
    if (sequence->pinned)
        residence_summon(errand->cache, sequence);
}

/*
 * The epoch changes at once, so that no request from before can follow. And it counts as a change,
 * so that none can follow that was told the new epoch by an `open` which came before.
 */
static struct errand *start_epoch(struct cache *cache, errand_step_fn *const *steps,
                                  struct sequence *sequence, bool created,
                                  const struct order *order, struct error *error)
{
    static const struct errand_plan plan = {NULL, end_epoch, true};
    uint64_t epoch = 0;
    struct errand *errand = NULL;
    if (!sequence_check_unleased(sequence, error) && !cache_draw_bits(&epoch, error))
        errand = errand_start(cache, &plan, sequence, order, error);
    if (!errand) {
        if (created)
            cache_delete(cache, sequence);
        return NULL;
    }
    errand_turn_to(errand, steps);
    errand->created = created;
    errand->outcome.position = -1;
    sequence->epoch = epoch;
    for (int32_t layer = 0; !created && layer < sequence->model->layer_count; layer++)
        sequence_promise(sequence, layer, sequence->layers[layer].promised.position, 0);
    return errand;
}

/* A target that turns out to be damaged is dropped, and the one before it is tried. */
static recurd_status find_target(struct errand *errand, int64_t position)
{
    do {
        errand_set_checkpoint(errand, checkpoint_before(errand->sequence, position));
        const recurd_status status = errand->image ? room_verify(errand, errand->image) : RECURD_OK;
        if (status)
            return status;
    } while (errand->image && !errand->checkpoint->listed);
    return RECURD_OK;
}

static recurd_status choose_rewind(struct errand *errand)
{
    struct sequence *sequence = errand->sequence;
    const int64_t position = sequence->layers[0].position;
    const struct checkpoint *target = checkpoint_before(sequence, errand->order.at.value);
    struct error ignored;
    if (position > errand->order.at.value || (target && target->position >= position) ||
        sequence->faulty_layers > 0 || sequence_check_level(sequence, &ignored)) {
        const recurd_status status = find_target(errand, errand->order.at.value);
        return status ? status : errand_turn_to(errand, moving_steps);
    }
    sequence_drop_drafts(errand->cache, sequence);
    errand->outcome.position = position;
    return RECURD_OK;
}

recurd_status cache_rewind(struct cache *cache, struct sequence *sequence,
                           const struct order *order, struct error *error)
{
    static errand_step_fn *const steps[] = {errand_await_turn, errand_await_saves, residence_settle,
                                            choose_rewind, NULL};
    return errand_started(start_epoch(cache, steps, sequence, false, order, error), error);
}

static recurd_status choose_last(struct errand *errand)
{
    const recurd_status status = find_target(errand, INT64_MAX);
    return status || !errand->checkpoint ? status : errand_turn_to(errand, moving_steps);
}

void cache_fall_back(struct cache *cache, struct sequence *sequence)
{
    static errand_step_fn *const steps[] = {errand_await_turn, errand_await_saves, choose_last,
                                            NULL};
    struct error error;
    start_epoch(cache, steps, sequence, false, NULL, &error);
}

/* A prompt that is asked for is likely to be asked for again, so it is brought into memory. */
static recurd_status choose_prefix(struct errand *errand)
{
    struct cache *cache = errand->cache;
    while (!errand->checkpoint || !errand->checkpoint->listed) {
        errand_set_checkpoint(
            errand, prefixes_find(&cache->prefixes, errand->sequence->model, errand->order.tokens));
        errand->outcome.tier = errand->image ? image_tier(errand->image, TIER_DEVICE) : TIER_NONE;
        if (!errand->image) {
            cache->counters.prefix_misses++;
            return errand_turn_to(errand, moving_steps);
        }
    }
    recurd_status status = room_raise(errand, errand->image);
    if (status == RECURD_FULL)
        status = room_verify(errand, errand->image);
    if (status)
        return status;
    cache->counters.prefix_hits++;
    cache->counters.prefix_tokens += errand->checkpoint->position;
    return errand_turn_to(errand, moving_steps);
}

recurd_status cache_look_up(struct cache *cache, struct sequence *sequence, bool created,
                            const struct order *order, struct error *error)
{
    static errand_step_fn *const steps[] = {errand_await_turn, errand_await_saves, choose_prefix,
                                            NULL};
    return errand_started(start_epoch(cache, steps, sequence, created, order, error), error);
}

static recurd_status describe_import(struct errand *errand)
{
    const struct order *order = &errand->order;
    struct model *model = errand->sequence->model;
    errand->image = image_create(errand->cache, model, &order->attachments, &errand->error);
    if (!errand->image)
        return errand->error.status;
    for (int32_t layer = 0; layer < model->layer_count; layer++)
        errand->image->positions[layer] = order->positions[layer];
    errand->checkpoint =
        checkpoint_create(errand->cache, errand->image, order->tokens, &errand->error);
    return errand->checkpoint ? RECURD_OK : errand->error.status;
}

static recurd_status copy_import(struct errand *errand)
{
    const struct span all = {NULL, errand->order.data, errand->image->bytes};
    return room_assemble(errand, errand->checkpoint, (struct move){.spans = {all}});
}

recurd_status cache_import(struct cache *cache, struct sequence *sequence, bool created,
                           const struct order *order, struct error *error)
{
    static errand_step_fn *const steps[] = {errand_await_turn,
                                            errand_await_saves,
                                            describe_import,
                                            copy_import,
                                            move_there,
                                            make_durable,
                                            NULL};
    return errand_started(start_epoch(cache, steps, sequence, created, order, error), error);
}

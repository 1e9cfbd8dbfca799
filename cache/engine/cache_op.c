#include "cache/engine/cache_op.h"

#include "cache/engine/maintenance.h"

#include <stdlib.h>

struct errand *errand_start(struct cache *cache, const struct errand_plan *plan,
                            struct sequence *sequence, const struct order *order,
                            struct error *error)
{
    const int32_t tickets = plan->takes_turn ? sequence->model->layer_count : 0;
    struct errand *errand = calloc(1, sizeof *errand + (size_t)tickets * sizeof(uint64_t));
    if (!errand) {
        error_set(error, RECURD_NO_MEMORY, "no memory to queue the request");
        return NULL;
    }
    errand->cache = cache;
    errand->plan = plan;
    errand->step = plan->steps;
    errand->order = order ? *order : (struct order){0};
    errand->outcome = (struct outcome){.sequence = sequence, .tier = TIER_NONE};
    errand->sequence = sequence;
    errand->has_tickets = plan->takes_turn;
    for (int32_t layer = 0; layer < tickets; layer++)
        errand->tickets[layer] = sequence_take_ticket(sequence, layer);
    if (sequence) {
        sequence->errands++;
        errand->leased = sequence->lease.phase == LEASE_HELD;
        errand->drafted = sequence->drafted_layers > 0;
    }
    TAILQ_INSERT_TAIL(&cache->errands, errand, link);
    return errand;
}

void errand_add_branch(struct errand *errand, struct sequence *branch)
{
    for (int32_t layer = 0; layer < branch->model->layer_count; layer++)
        sequence_take_ticket(branch, layer);
    branch->errands++;
    branch->attendant = errand;
    errand->branch = errand->outcome.sequence = branch;
}

recurd_status errand_turn_to(struct errand *errand, errand_step_fn *const *steps)
{
    errand->step = steps;
    return RECURD_OK;
}

void errand_set_checkpoint(struct errand *errand, struct checkpoint *checkpoint)
{
    if (checkpoint)
        checkpoint->references++;
    errand_set_image(errand, checkpoint ? checkpoint->image : NULL);
    checkpoint_release(errand->cache, errand->checkpoint);
    errand->checkpoint = checkpoint;
}

void errand_set_image(struct errand *errand, struct image *image)
{
    if (image)
        image_retain(errand->cache, image);
    image_release(errand->cache, errand->image);
    errand->image = image;
}

void errand_delete_if_failed(struct errand *errand, struct sequence *made)
{
    if (errand->error.status == RECURD_OK)
        return;
    error_wrap(&errand->error, "cannot create sequence \"%.128s\"", made->id);
    sequence_halt(made, &errand->error);
    cache_delete(errand->cache, made);
}

recurd_status errand_await_turn(struct errand *errand)
{
    struct sequence *sequence = errand->sequence;
    for (int32_t layer = sequence->model->layer_count - 1; layer >= 0; layer--)
        if (!sequence_is_serving(sequence, layer, errand->tickets[layer]))
            return CACHE_WAIT;
    if (sequence->loading || sequence->owing_layers > 0)
        return CACHE_WAIT;
    sequence->attendant = errand;
    return RECURD_OK;
}

static void return_tickets(struct cache *cache, struct sequence *sequence)
{
    sequence->attendant = NULL;
    for (int32_t layer = 0; layer < sequence->model->layer_count; layer++)
        cache_return_ticket(cache, sequence, layer);
}

void errand_leave_turn(struct errand *errand)
{
    if (errand->has_tickets)
        return_tickets(errand->cache, errand->sequence);
    if (errand->has_tickets && errand->branch)
        return_tickets(errand->cache, errand->branch);
    errand->has_tickets = false;
}

recurd_status errand_check_halt(struct errand *errand)
{
    return sequence_check_halt(errand->sequence, &errand->error);
}

recurd_status errand_await_saves(struct errand *errand)
{
    return errand->sequence->saves_under_way > 0 ? CACHE_WAIT : RECURD_OK;
}

static void let_go(struct cache *cache, struct sequence *sequence)
{
    if (sequence) {
        sequence->errands--;
        cache_reap(cache, sequence);
    }
}

static void destroy(struct errand *errand)
{
    struct cache *cache = errand->cache;
    errand_set_checkpoint(errand, NULL);
    checkpoint_release(cache, errand->successor);
    let_go(cache, errand->sequence);
    let_go(cache, errand->branch);
    model_release(errand->model);
    free(errand->progress);
    free(errand->state);
    free(errand->outcome.data);
    TAILQ_REMOVE(&cache->errands, errand, link);
    free(errand);
}

static void conclude(struct errand *errand)
{
    if (errand->plan->end)
        errand->plan->end(errand);
    if (errand->error.status) {
        free(errand->outcome.data);
        errand->outcome.data = NULL;
        errand->outcome.failure = &errand->error;
    }
    errand->outcome.checkpoint = errand->checkpoint;
    if (errand->order.done) {
        errand->order.done(errand->order.context, &errand->outcome);
        errand->outcome.data = NULL;
    }
    errand_leave_turn(errand);
}

/* Returns whether it is over. */
static bool advance(struct errand *errand, bool *progressed)
{
    errand->cache->crowded |= errand->moving && errand->making_room;
    while (!errand->moving) {
        errand_step_fn *const *step = errand->step;
        errand->making_room = false;
        if (errand->error.status || !*step)
            return true;
        const recurd_status status = (*step)(errand);
        if (!errand->moving) /* or else the error is its thread's by now */
            errand->error.status = status == CACHE_WAIT ? RECURD_OK : status;
        if (status == CACHE_WAIT)
            break;
        errand->step += errand->step == step;
        errand->dead_ends = 0;
        *progressed = true;
    }
    return false;
}

bool cache_pump(struct cache *cache)
{
    cache->now_ms = cache->io.now_ms(cache->io.context);
    cache->crowded = false;
    bool progressed = false;
    for (struct errand *errand = TAILQ_FIRST(&cache->errands), *next; errand; errand = next) {
        const bool over = advance(errand, &progressed);
        if (over)
            conclude(errand);
        next = TAILQ_NEXT(errand, link);
        if (over)
            destroy(errand);
        progressed |= over;
    }
    return upkeep_tidy(cache) || progressed;
}

void errand_discard_all(struct cache *cache)
{
    for (struct errand *errand = TAILQ_FIRST(&cache->errands), *next; errand; errand = next) {
        next = TAILQ_NEXT(errand, link);
        destroy(errand);
    }
}

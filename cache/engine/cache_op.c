#include "cache/engine/cache_op.h"

#include "cache/engine/maintenance.h"

#include <stdlib.h>

struct cache_op *cache_op_start(struct cache *cache, const struct cache_op_plan *plan,
                                struct sequence *sequence, const struct cache_args *args,
                                struct error *error)
{
    const int32_t tickets = plan->takes_turn ? sequence->model->layer_count : 0;
    struct cache_op *op = calloc(1, sizeof *op + (size_t)tickets * sizeof(uint64_t));
    if (!op) {
        error_set(error, RECURD_NO_MEMORY, "no memory to queue the request");
        return NULL;
    }
    op->cache = cache;
    op->plan = plan;
    op->step = plan->steps;
    op->args = args ? *args : (struct cache_args){0};
    op->result = (struct cache_result){.sequence = sequence, .tier = TIER_NONE};
    op->sequence = sequence;
    op->has_tickets = plan->takes_turn;
    for (int32_t layer = 0; layer < tickets; layer++)
        op->tickets[layer] = sequence_take_ticket(sequence, layer);
    if (sequence) {
        sequence->ops++;
        op->leased = sequence->lease.phase == LEASE_HELD;
        op->drafted = sequence->drafted_layers > 0;
    }
    TAILQ_INSERT_TAIL(&cache->ops, op, link);
    return op;
}

void cache_op_add_branch(struct cache_op *op, struct sequence *branch)
{
    for (int32_t layer = 0; layer < branch->model->layer_count; layer++)
        sequence_take_ticket(branch, layer);
    branch->ops++;
    branch->attendant = op;
    op->branch = op->result.sequence = branch;
}

recurd_status cache_op_turn_to(struct cache_op *op, cache_op_step_fn *const *steps)
{
    op->step = steps;
    return RECURD_OK;
}

void cache_op_set_checkpoint(struct cache_op *op, struct checkpoint *checkpoint)
{
    if (checkpoint)
        checkpoint->references++;
    cache_op_set_image(op, checkpoint ? checkpoint->snapshot : NULL);
    checkpoint_release(op->cache, op->checkpoint);
    op->checkpoint = checkpoint;
}

void cache_op_set_image(struct cache_op *op, struct snapshot *snapshot)
{
    if (snapshot)
        snapshot_retain(op->cache, snapshot);
    snapshot_release(op->cache, op->snapshot);
    op->snapshot = snapshot;
}

void cache_op_delete_if_failed(struct cache_op *op, struct sequence *made)
{
    if (op->error.status == RECURD_OK)
        return;
    error_wrap(&op->error, "cannot create sequence \"%.128s\"", made->id);
    sequence_halt(made, &op->error);
    cache_delete(op->cache, made);
}

recurd_status cache_op_await_turn(struct cache_op *op)
{
    struct sequence *sequence = op->sequence;
    for (int32_t layer = sequence->model->layer_count - 1; layer >= 0; layer--)
        if (!sequence_is_serving(sequence, layer, op->tickets[layer]))
            return CACHE_WAIT;
    if (sequence->loading || sequence->owing_layers > 0)
        return CACHE_WAIT;
    sequence->attendant = op;
    return RECURD_OK;
}

static void return_tickets(struct cache *cache, struct sequence *sequence)
{
    sequence->attendant = NULL;
    for (int32_t layer = 0; layer < sequence->model->layer_count; layer++)
        cache_return_ticket(cache, sequence, layer);
}

void cache_op_leave_turn(struct cache_op *op)
{
    if (op->has_tickets)
        return_tickets(op->cache, op->sequence);
    if (op->has_tickets && op->branch)
        return_tickets(op->cache, op->branch);
    op->has_tickets = false;
}

recurd_status cache_op_check_halt(struct cache_op *op)
{
    return sequence_check_halt(op->sequence, &op->error);
}

recurd_status cache_op_await_saves(struct cache_op *op)
{
    return op->sequence->saves_under_way > 0 ? CACHE_WAIT : RECURD_OK;
}

static void let_go(struct cache *cache, struct sequence *sequence)
{
    if (sequence) {
        sequence->ops--;
        cache_reap(cache, sequence);
    }
}

static void destroy(struct cache_op *op)
{
    struct cache *cache = op->cache;
    cache_op_set_checkpoint(op, NULL);
    checkpoint_release(cache, op->successor);
    let_go(cache, op->sequence);
    let_go(cache, op->branch);
    model_release(op->model);
    free(op->progress);
    free(op->state);
    free(op->result.data);
    TAILQ_REMOVE(&cache->ops, op, link);
    free(op);
}

static void conclude(struct cache_op *op)
{
    if (op->plan->end)
        op->plan->end(op);
    if (op->error.status) {
        free(op->result.data);
        op->result.data = NULL;
        op->result.failure = &op->error;
    }
    op->result.checkpoint = op->checkpoint;
    if (op->args.done) {
        op->args.done(op->args.context, &op->result);
        op->result.data = NULL;
    }
    cache_op_leave_turn(op);
}

/* Returns whether it is over. */
static bool advance(struct cache_op *op, bool *progressed)
{
    op->cache->crowded |= op->moving && op->making_room;
    while (!op->moving) {
        cache_op_step_fn *const *step = op->step;
        op->making_room = false;
        if (op->error.status || !*step)
            return true;
        const recurd_status status = (*step)(op);
        if (!op->moving) /* or else the error is its thread's by now */
            op->error.status = status == CACHE_WAIT ? RECURD_OK : status;
        if (status == CACHE_WAIT)
            break;
        op->step += op->step == step;
        op->dead_ends = 0;
        *progressed = true;
    }
    return false;
}

bool cache_pump(struct cache *cache)
{
    cache->now_ms = cache->io.now_ms(cache->io.context);
    cache->crowded = false;
    bool progressed = false;
    for (struct cache_op *op = TAILQ_FIRST(&cache->ops), *next; op; op = next) {
        const bool over = advance(op, &progressed);
        if (over)
            conclude(op);
        next = TAILQ_NEXT(op, link);
        if (over)
            destroy(op);
        progressed |= over;
    }
    return maintenance_tidy(cache) || progressed;
}

void cache_op_discard_all(struct cache *cache)
{
    for (struct cache_op *op = TAILQ_FIRST(&cache->ops), *next; op; op = next) {
        next = TAILQ_NEXT(op, link);
        destroy(op);
    }
}

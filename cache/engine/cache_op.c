#include "cache/engine/cache_op.h"

#include "cache/objects/ledger.h"
#include "cache/objects/registry.h"

#include <assert.h>
#include <stdlib.h>

enum {
    MOST_OVERTAKEN = 8 /* times, so that background work is slowed but never starved */
};

static struct cache_op_list *list_of(const struct cache_op *op)
{
    return op->plan->is_remote ? &op->cache->remote.ops : &op->cache->ops;
}

struct cache_op *cache_op_start(struct cache *cache, const struct cache_op_plan *plan,
                                struct sequence *sequence, const struct cache_args *args,
                                struct error *error)
{
    const int32_t tickets = sequence ? sequence->model->layer_count : 0;
    struct cache_op *op = calloc(1, sizeof *op + (size_t)tickets * sizeof(uint64_t));
    if (!op || (plan->state_bytes > 0 && !(op->state = calloc(1, plan->state_bytes)))) {
        free(op);
        error_set(error, RECURD_NO_MEMORY, "no memory to queue the request");
        return NULL;
    }
    op->cache = cache;
    op->plan = plan;
    op->step = plan->steps;
    op->args = args ? *args : (struct cache_args){0};
    op->result = (struct cache_result){.sequence = sequence, .tier = TIER_NONE};
    op->sequence = sequence;
    op->hold = op->args.hold ? hold_retain(op->args.hold) : NULL;
    if (sequence && plan->takes_turn)
        cache_op_take_tickets(op, EVERY_LAYER);
    if (sequence) {
        sequence->ops++;
        op->leased = sequence->lease.phase == LEASE_HELD;
        op->drafted = sequence->drafted_layers > 0;
    }
    TAILQ_INSERT_TAIL(list_of(op), op, link);
    cache->remote.op_count += plan->is_remote;
    cache->remote.has_news |= plan->is_remote;
    return op;
}

static void work(void *argument)
{
    struct cache_op *op = argument;
    op->error.status = op->call.work(op, &op->error);
}

static void wake(struct cache_op *op)
{
    op->resting = false;
    op->cache->remote.has_news |= op->plan->is_remote;
}

static void dispatch(struct cache *cache, enum io_thread thread);

static void on_complete(void *argument)
{
    struct cache_op *op = argument;
    const enum io_thread thread = op->call.thread;
    op->cache->queues[thread].running--;
    op->cache->queues[thread].busy &= ~(1U << (op->call.worker - io_first_worker(thread)));
    wake(op);
    if (op->call.on_complete)
        op->call.on_complete(op);
    if (thread == IO_THREAD_DISK)
        ledger_measure_disk(op->cache);
    dispatch(op->cache, thread);
}

static void dispatch(struct cache *cache, enum io_thread thread)
{
    struct thread_queue *queue = &cache->queues[thread];
    struct cache_op *op = TAILQ_FIRST(&queue->waiting);
    if (!op || queue->running == io_thread_width(thread))
        return;
    TAILQ_REMOVE(&queue->waiting, op, queue_link);
    const int idle = __builtin_ctz(~queue->busy);
    queue->busy |= 1U << idle;
    queue->running++;
    op->call.worker = io_first_worker(thread) + idle;
    if (op->call.on_start)
        op->call.on_start(op);
    cache->io.run(cache->io.context, op->call.worker, work, on_complete, op);
}

recurd_status cache_op_call(struct cache_op *op, struct thread_call call)
{
    struct cache_op_list *waiting = &op->cache->queues[call.thread].waiting;
    assert(!op->resting);
    op->call = call;
    op->resting = true;
    op->error.status = RECURD_OK;
    struct cache_op *before = TAILQ_LAST(waiting, cache_op_list);
    while (before && !call.yields && before->call.yields &&
           before->call.overtaken++ < MOST_OVERTAKEN)
        before = TAILQ_PREV(before, cache_op_list, queue_link);
    if (before)
        TAILQ_INSERT_AFTER(waiting, before, op, queue_link);
    else
        TAILQ_INSERT_HEAD(waiting, op, queue_link);
    dispatch(op->cache, call.thread);
    return RECURD_OK;
}

void cache_op_resume(void *parent, const struct cache_result *result)
{
    struct cache_op *op = parent;
    wake(op);
    if (result->failure)
        op->error = *result->failure;
}

recurd_status cache_op_await_child(struct cache_op *op, recurd_status started)
{
    op->call = (struct thread_call){0};
    op->resting = started == RECURD_OK;
    op->error.status = started;
    return started;
}

void children_note_failure(struct children *children, const struct error *failure)
{
    if (children->failed++ == 0)
        children->failure = *failure;
}

void children_note(void *children, const struct cache_result *result)
{
    ((struct children *)children)->under_way--;
    if (result->failure)
        children_note_failure(children, result->failure);
}

recurd_status children_await(struct cache_op *op, const struct children *children)
{
    return children->under_way > 0 ? CACHE_WAIT : (op->error = children->failure).status;
}

recurd_status cache_op_claim(struct cache_op *op, struct room wanted, struct room freed)
{
    if (op->sequence ? ledger_check(op->cache, op->sequence->model, wanted, freed, &op->error)
                     : ledger_check_stored(op->cache, op->model, wanted, freed, &op->error))
        return op->error.status;
    ledger_add(&op->claim, wanted);
    ledger_add(&op->cache->ledger.promised, wanted);
    return RECURD_OK;
}

void cache_op_release_room(struct cache_op *op)
{
    ledger_subtract(&op->cache->ledger.promised, op->claim);
    op->cache->ledger.reserved_disk_bytes -= op->reserved_disk_bytes;
    op->claim = (struct room){0};
    op->reserved_disk_bytes = 0;
}

void cache_op_discard_file(struct cache_op *op)
{
    if (op->file)
        state_dir_rename(&op->cache->state_dir, op->file, FILE_GONE);
    op->file = NULL;
}

void cache_op_take_tickets(struct cache_op *op, int32_t layer)
{
    op->layer = layer == EVERY_LAYER ? 0 : layer;
    op->ticket_count = layer == EVERY_LAYER ? op->sequence->model->layer_count : 1;
    for (int32_t i = 0; i < op->ticket_count; i++)
        op->tickets[i] = sequence_take_ticket(op->sequence, op->layer + i);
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
    cache_op_set_snapshot(op, checkpoint ? checkpoint->snapshot : NULL);
    checkpoint_release(op->cache, op->checkpoint);
    op->checkpoint = checkpoint;
}

void cache_op_set_snapshot(struct cache_op *op, struct snapshot *snapshot)
{
    if (snapshot)
        snapshot_retain(op->cache, snapshot);
    snapshot_release(op->cache, op->snapshot);
    op->snapshot = snapshot;
}

void cache_op_keep_files(struct cache_op *op, struct snapshot *snapshot)
{
    if (snapshot) {
        snapshot->savers++;
        snapshot_retain(op->cache, snapshot);
    }
    if (op->filed)
        op->filed->savers--;
    snapshot_release(op->cache, op->filed);
    op->filed = snapshot;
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

static void return_tickets(struct cache_op *op, struct sequence *sequence)
{
    if (sequence && sequence->attendant == op)
        sequence->attendant = NULL;
    for (int32_t i = 0; sequence && i < op->ticket_count; i++)
        cache_return_ticket(op->cache, sequence, op->layer + i);
}

void cache_op_leave_turn(struct cache_op *op)
{
    return_tickets(op, op->sequence);
    return_tickets(op, op->branch);
    op->ticket_count = 0;
}

recurd_status cache_op_check_halt(struct cache_op *op)
{
    return sequence_check_halt(op->sequence, &op->error);
}

recurd_status cache_op_await_saves(struct cache_op *op)
{
    return op->sequence->saves_under_way > 0 ? CACHE_WAIT : RECURD_OK;
}

recurd_status cache_op_await_earlier(struct cache_op *op)
{
    return TAILQ_FIRST(list_of(op)) == op ? RECURD_OK : CACHE_WAIT;
}

static void let_go(struct cache *cache, struct sequence *sequence)
{
    if (sequence) {
        sequence->ops--;
        registry_reap(cache, sequence);
    }
}

static void destroy(struct cache_op *op)
{
    struct cache *cache = op->cache;
    if (op->release_state)
        op->release_state(op);
    cache_op_release_room(op);
    cache_op_discard_file(op);
    cache_op_keep_files(op, NULL);
    cache_op_set_checkpoint(op, NULL);
    checkpoint_release(cache, op->successor);
    let_go(cache, op->sequence);
    let_go(cache, op->branch);
    hold_release(cache, op->hold);
    model_release(op->model);
    free(op->progress);
    free(op->attachment_names);
    free(op->state);
    free(op->result.data);
    TAILQ_REMOVE(list_of(op), op, link);
    cache->remote.op_count -= op->plan->is_remote;
    free(op);
}

static void conclude(struct cache_op *op)
{
    cache_op_release_room(op);
    if (op->plan->end)
        op->plan->end(op);
    cache_op_keep_files(op, NULL);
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
    op->cache->crowded |= op->resting && op->making_room;
    while (!op->resting) {
        cache_op_step_fn *const *step = op->step;
        op->making_room = false;
        if (op->error.status || !*step)
            return true;
        const recurd_status status = (*step)(op);
        if (!op->resting) /* otherwise the error belongs to its thread by now */
            op->error.status = status == CACHE_WAIT ? RECURD_OK : status;
        if (status == CACHE_WAIT)
            break;
        op->step += op->step == step;
        op->dead_ends = 0;
        *progressed = true;
    }
    return false;
}

static bool pump_list(struct cache_op_list *list)
{
    bool progressed = false;
    for (struct cache_op *op = TAILQ_FIRST(list), *next; op; op = next) {
        const bool over = advance(op, &progressed);
        if (over)
            conclude(op);
        next = TAILQ_NEXT(op, link);
        if (over)
            destroy(op);
        progressed |= over;
    }
    return progressed;
}

bool cache_op_pump(struct cache *cache)
{
    cache->crowded = cache->starved = false;
    const bool progressed = pump_list(&cache->ops);
    if (!cache->remote.has_news)
        return progressed;
    cache->remote.has_news = false;
    return pump_list(&cache->remote.ops) || progressed;
}

static void discard_list(struct cache_op_list *list)
{
    for (struct cache_op *op = TAILQ_FIRST(list), *next; op; op = next) {
        next = TAILQ_NEXT(op, link);
        destroy(op);
    }
}

void cache_op_discard_all(struct cache *cache)
{
    discard_list(&cache->ops);
    discard_list(&cache->remote.ops);
}

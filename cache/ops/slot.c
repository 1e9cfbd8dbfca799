/*
 * What work on a slot calls: advances, and the tasks that read or write one layer. The work holds a
 * ticket, waits here until its sequence is resident, and reports what it changed. If the sequence
 * cannot be brought in, all work that holds a ticket fails with the cause.
 */
#include "cache/engine/residency.h"
#include "cache/objects/history.h"
#include "cache/objects/ledger.h"
#include "cache/ops/scheduled_checkpoint.h"

recurd_status cache_check_fixing(const struct cache *cache, const struct sequence *sequence,
                                 struct error *error)
{
    return sequence->fixed
               ? RECURD_OK
               : ledger_check_device(cache, model_device_bytes(sequence->model), 1, error);
}

recurd_status cache_check_reach(const struct cache *cache, const struct sequence *sequence,
                                struct error *error)
{
    return sequence->resident ? RECURD_OK : cache_check_fixing(cache, sequence, error);
}

recurd_status cache_ready_slot(struct cache *cache, struct sequence *sequence, int32_t layer,
                               struct error *error)
{
    if (!sequence->halt)
        residency_page_in(cache, sequence);
    if (sequence_check_halt(sequence, error))
        return error->status;
    return sequence->resident && !sequence->layers[layer].owes ? RECURD_OK : CACHE_WAIT;
}

static void note_write(struct cache *cache, struct sequence *sequence, int32_t layer,
                       int64_t position)
{
    sequence->layers[layer].position = position;
    sequence_set_clean(sequence, NULL);
    sequence_touch(cache, sequence);
    sequence_mark_unsaved(cache, sequence);
}

void cache_note_advance(struct cache *cache, struct sequence *sequence, int32_t layer,
                        int32_t tokens)
{
    if (tokens == 0)
        return;
    note_write(cache, sequence, layer, sequence->layers[layer].position + tokens);
    scheduled_checkpoint_note_advance(cache, sequence, layer, tokens);
}

void cache_note_set(struct cache *cache, struct sequence *sequence, int32_t layer, int64_t position)
{
    note_write(cache, sequence, layer, position);
    history_abandon_all_declared(cache, sequence);
}

/* Tasks */

static recurd_status await_task_turn(struct cache_op *op)
{
    const struct cache_task *task = op->task;
    for (int32_t i = op->ticket_count - 1; i >= 0; i--)
        if (!sequence_is_serving(op->sequence, op->layer + i, op->tickets[i]))
            return CACHE_WAIT;
    return task->awaited && !task->awaited->answered ? CACHE_WAIT : RECURD_OK;
}

static recurd_status await_slot(struct cache_op *op)
{
    struct cache_task *task = op->task;
    recurd_status status = RECURD_OK;
    for (int32_t i = 0; task->needs_slot && i < op->ticket_count && status == RECURD_OK; i++)
        status = cache_ready_slot(op->cache, op->sequence, op->layer + i, &op->error);
    task->halted = status != RECURD_OK && status != CACHE_WAIT;
    return status;
}

static recurd_status work(struct cache_op *op, struct error *error)
{
    (void)error;
    op->task->work(op->args.context);
    return RECURD_OK;
}

static recurd_status start_work(struct cache_op *op)
{
    return op->task->work ? cache_op_call(op, (struct thread_call){IO_THREAD_SLOT, work})
                          : RECURD_OK;
}

recurd_status cache_start_task(struct cache *cache, struct cache_task *task,
                               const struct cache_args *args, struct error *error)
{
    static cache_op_step_fn *const steps[] = {await_task_turn, await_slot, start_work, NULL};
    static const struct cache_op_plan plan = {steps};
    struct cache_op *op = cache_op_start(cache, &plan, task->sequence, args, error);
    if (!op)
        return error->status;
    op->task = task;
    if (task->sequence)
        cache_op_take_tickets(op, task->layer);
    return RECURD_OK;
}

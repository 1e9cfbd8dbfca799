/*
 * The operations that copy a state or its attachments out of the cache, from whichever tier has
 * them. They move nothing. If the only file turns out to be damaged, they fail with RECURD_DAMAGED.
 */
#include "cache/ops/reading.h"

#include "cache/engine/copy.h"
#include "cache/ops/capture.h"

#include <stdlib.h>

static recurd_status allocate(struct cache_op *op, size_t bytes)
{
    if (!op->result.data)
        op->result.data = calloc(1, bytes);
    return op->result.data ? RECURD_OK
                           : error_set(&op->error, RECURD_NO_MEMORY, "no memory to read the state");
}

/* A damaged file does not fail an I/O request, since the snapshot may have another. */
static void note_success(struct cache_op *op)
{
    op->cursor += op->error.status == RECURD_OK;
}

/* The snapshot's own bytes from `offset` on, and then the pages of its attachments, one by one. */
static recurd_status fetch(struct cache_op *op, size_t offset)
{
    struct snapshot *snapshot = op->snapshot;
    const size_t slot_bytes = snapshot->model->slot_bytes;
    const size_t bytes = slot_bytes + snapshot->attachments.bytes - offset;
    if (snapshot->blank)
        return allocate(op, bytes);
    op->cursor += op->cursor == 0 && offset == snapshot->bytes;
    while (op->cursor > 0 && op->cursor < snapshot_chain_count(snapshot) &&
           !snapshot_chain(snapshot, op->cursor))
        op->cursor++;
    if (op->cursor == snapshot_chain_count(snapshot))
        return RECURD_OK;
    struct snapshot *source = op->cursor > 0 ? snapshot_chain(snapshot, op->cursor) : snapshot;
    if (snapshot_is_lost(source))
        return error_set(&op->error, RECURD_DAMAGED,
                         "a file of sequence \"%.128s\" was damaged, and is set aside",
                         op->sequence->id);
    const struct cache_args *args = &op->args;
    char *to = args->room && !op->result.data ? args->room(args->context, bytes) : NULL;
    if (!to && allocate(op, bytes))
        return op->error.status;
    to = to ? to : op->result.data;
    if (source->page) {
        to += slot_bytes + snapshot->attachments.entries[op->cursor - 1].offset - offset;
        offset = 0;
    }
    copy_fetch(op, (struct io_request){.on_complete = note_success,
                                       .source = source,
                                       .offset = offset,
                                       .spans = {{to, NULL, source->bytes - offset}}});
    return CACHE_WAIT;
}

recurd_status reading_copy_snapshot(struct cache_op *op)
{
    return op->snapshot ? fetch(op, 0) : RECURD_OK;
}

static recurd_status choose_state(struct cache_op *op)
{
    struct sequence *sequence = op->sequence;
    struct checkpoint *named = NULL;
    if (capture_find(op, &named))
        return op->error.status;
    cache_op_set_checkpoint(op, named ? named : sequence->clean_checkpoint);
    if (!op->snapshot)
        cache_op_set_snapshot(op, sequence->backing);
    return RECURD_OK;
}

static recurd_status copy_state(struct cache_op *op)
{
    const struct sequence *sequence = op->sequence;
    const size_t bytes = sequence->model->slot_bytes;
    if (op->snapshot)
        return fetch(op, 0);
    if (allocate(op, bytes))
        return op->error.status;
    const char *slot = op->cache->pool.base + sequence->slot.extent.offset;
    return sequence->resident
               ? copy_spans(op, (struct io_request){.reads_slot = true,
                                                    .spans = {{op->result.data, slot, bytes}}})
               : RECURD_OK;
}

recurd_status cache_read_state(struct cache *cache, struct sequence *sequence,
                               const struct cache_args *args, struct error *error)
{
    static cache_op_step_fn *const steps[] = {
        cache_op_await_turn, residency_settle, cache_op_check_halt,   capture_observe,
        choose_state,        copy_state,       capture_observe_again, NULL};
    static const struct cache_op_plan plan = {steps, NULL, true};
    return cache_op_started(cache_op_start(cache, &plan, sequence, args, error), error);
}

static recurd_status choose_cargo(struct cache_op *op)
{
    const struct sequence *sequence = op->sequence;
    const struct wire_optional at = op->args.at;
    cache_op_set_checkpoint(op, at.present ? checkpoint_at(sequence, at.value)
                                           : checkpoint_before(sequence, INT64_MAX));
    if (!op->checkpoint && at.present)
        return error_set(&op->error, RECURD_NOT_FOUND,
                         "sequence \"%.128s\" has no checkpoint at position %lld", sequence->id,
                         (long long)at.value);
    if (!op->checkpoint)
        return error_set(&op->error, RECURD_NOT_FOUND, "sequence \"%.128s\" has no checkpoint",
                         sequence->id);
    op->result.position = op->checkpoint->position;
    cache_op_leave_turn(op);
    return RECURD_OK;
}

static recurd_status copy_attachments(struct cache_op *op)
{
    const struct snapshot *snapshot = op->snapshot;
    return snapshot->attachments.bytes > 0 ? fetch(op, snapshot->model->slot_bytes) : RECURD_OK;
}

recurd_status cache_read_cargo(struct cache *cache, struct sequence *sequence, bool attachments,
                               const struct cache_args *args, struct error *error)
{
    static cache_op_step_fn *const finding[] = {cache_op_await_turn, choose_cargo, NULL};
    static cache_op_step_fn *const reading[] = {cache_op_await_turn, choose_cargo, copy_attachments,
                                                NULL};
    static const struct cache_op_plan plans[] = {{finding, NULL, true}, {reading, NULL, true}};
    return cache_op_started(cache_op_start(cache, &plans[attachments], sequence, args, error),
                            error);
}

#include "cache/ops/import_file.h"

#include "cache/disk/stored.h"
#include "cache/engine/residency.h"
#include "cache/objects/history.h"
#include "cache/objects/ledger.h"
#include "cache/ops/saving.h"

#include <string.h>

/* The operation's state is the file's `struct stored`. */
static recurd_status read_header(struct cache_op *op, struct error *error)
{
    return stored_read_scratch(op->cache, op->file->number, op->state, error);
}

static recurd_status start_reading(struct cache_op *op)
{
    return cache_op_call(op, (struct thread_call){IO_THREAD_DISK, read_header});
}

static recurd_status describe(struct cache_op *op)
{
    struct stored *stored = op->state;
    const char *id = stored->state.id;
    if (strcmp(stored_tenant(stored), op->model->tenant) != 0 || stored->state.base ||
        (op->sequence ? !id || strcmp(id, op->sequence->id) != 0
                      : !stored->tokens && !stored->state.tokens_are_paged))
        return error_set(&op->error, RECURD_DAMAGED, "its file holds something else");
    struct checkpoint *made = stored_describe(op->cache, op->model, stored, NULL, &op->error);
    cache_op_set_checkpoint(op, made);
    checkpoint_release(op->cache, made);
    return op->checkpoint ? RECURD_OK : op->error.status;
}

static recurd_status count_file(struct cache_op *op)
{
    const struct stored *stored = op->state;
    struct cache *cache = op->cache;
    state_dir_resize(&cache->state_dir, op->file, stored->file_bytes);
    ledger_measure_disk(cache);
    struct room wanted = {.disk_bytes = op->file->bytes};
    FOR_EACH_PAGE (page, op->snapshot)
        wanted.disk_bytes += page->asked_saves > 0 ? 0 : snapshot_file_bytes(page);
    if (op->sequence && cache_op_claim(op, wanted, (struct room){0}))
        return op->error.status;
    if (!evict_reserve_disk(op, 0, ledger_disk_limit(cache), NULL,
                            op->sequence ? EFFORT_PROMISED : EFFORT_EVICT))
        return ledger_refuse_file(cache, stored->file_bytes, &op->error);
    stored_attach(cache, stored, op->checkpoint, op->file);
    op->file = NULL;
    return RECURD_OK;
}

static recurd_status verify(struct cache_op *op)
{
    const recurd_status status = residency_verify(op, op->snapshot);
    if (status || !snapshot_is_lost(op->snapshot))
        return status;
    return error_set(&op->error, RECURD_DAMAGED, "its file does not match its checksums");
}

static recurd_status enlist(struct cache_op *op)
{
    struct cache *cache = op->cache;
    struct checkpoint *checkpoint = op->checkpoint;
    if (op->model->undefined)
        return error_set(&op->error, RECURD_NOT_FOUND, "its model has been undefined");
    checkpoint->shared |= !op->sequence;
    checkpoint_list(cache, checkpoint, op->sequence);
    checkpoint_index(cache, checkpoint);
    if (op->sequence) {
        history_reset(cache, op->sequence, checkpoint);
        op->sequence->uploaded = checkpoint->edition;
    } else if (!checkpoint_is_indexed(checkpoint)) {
        checkpoint_drop(cache, checkpoint);
        return RECURD_OK;
    }
    return saving_start_checkpoint(cache, checkpoint, op->sequence ? FILE_SAVE : FILE_PREFIX, NULL,
                                   &op->error);
}

static void end(struct cache_op *op)
{
    stored_close(op->state);
    if (op->sequence)
        cache_op_delete_if_failed(op, op->sequence);
}

recurd_status import_file_start(struct cache *cache, struct model *model, const char *id,
                                struct disk_file *file, const struct cache_args *args,
                                struct error *error)
{
    static cache_op_step_fn *const steps[] = {
        cache_op_await_turn, start_reading, describe, count_file, verify, enlist, NULL};
    static const struct cache_op_plan plans[] = {
        {steps + 1, end, .state_bytes = sizeof(struct stored)},
        {steps, end, true, .state_bytes = sizeof(struct stored)}};
    struct sequence *sequence = NULL;
    struct error absent;
    if (cache->stopping || model->undefined)
        return error_set(error, RECURD_UNAVAILABLE,
                         "the daemon is stopping, or the model has gone");
    if (id && cache_find(cache, model->tenant, id, &sequence, &absent) == RECURD_OK)
        return error_set(error, RECURD_CONFLICT, "a sequence of that id was made here meanwhile");
    if (id && cache_create(cache, model, id, &sequence, error))
        return error->status;
    struct cache_op *op = cache_op_start(cache, &plans[id != NULL], sequence, args, error);
    if (!op) {
        if (sequence)
            cache_delete(cache, sequence);
        return error->status;
    }
    op->file = file;
    op->model = model_retain(model);
    return RECURD_OK;
}

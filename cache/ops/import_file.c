#include "cache/ops/import_file.h"

#include "cache/disk/stored.h"
#include "cache/engine/evict.h"
#include "cache/engine/residency.h"
#include "cache/ops/saving.h"

#include <stdlib.h>
#include <string.h>

struct import_file {
    struct disk_file *disk_file; /* NULL once it is a snapshot's */
    struct file_name name;
    size_t bytes;
    struct stored stored;
};

recurd_status import_file_reserve(struct cache *cache, struct model *model, bool is_sequence,
                                  struct disk_file **disk_file, struct error *error)
{
    if (is_sequence && (budget_check(cache, model, model->slot_bytes, 0, error) ||
                        budget_check_save(cache, model, model->slot_bytes, error)))
        return error->status;
    *disk_file = state_dir_add(&cache->state_dir, 0, FILE_SCRATCH, 0, error);
    return *disk_file ? RECURD_OK : error->status;
}

static recurd_status read_header(struct cache_op *op, struct error *error)
{
    struct import_file *self = op->state;
    struct disk_reader file;
    if (disk_open(op->cache, self->name, &file, error))
        return error->status;
    self->bytes = file.bytes;
    const recurd_status status = stored_read(&file, &self->stored, error);
    disk_close(&file);
    return status;
}

static recurd_status start_reading(struct cache_op *op)
{
    return io_request_start(op, (struct io_request){IO_THREAD_DISK, read_header});
}

static recurd_status describe(struct cache_op *op)
{
    struct stored *stored = &((struct import_file *)op->state)->stored;
    const char *id = stored->state.id;
    if (strcmp(stored_tenant(stored), op->model->tenant) != 0 ||
        (op->sequence ? !id || strcmp(id, op->sequence->id) != 0 : !stored->tokens))
        return error_set(&op->error, RECURD_DAMAGED, "its file holds something else");
    struct checkpoint *made = stored_describe(op->cache, op->model, stored, &op->error);
    cache_op_set_checkpoint(op, made);
    checkpoint_release(op->cache, made);
    return op->checkpoint ? RECURD_OK : op->error.status;
}

static recurd_status count_file(struct cache_op *op)
{
    struct import_file *self = op->state;
    const recurd_status status = evict_from_disk(op, op->snapshot, NULL);
    if (status)
        return status;
    state_dir_resize(&op->cache->state_dir, self->disk_file, self->bytes);
    stored_attach(op->cache, &self->stored, op->checkpoint, self->disk_file);
    self->disk_file = NULL;
    return RECURD_OK;
}

static recurd_status verify(struct cache_op *op)
{
    const recurd_status status = tier_verify(op, op->snapshot);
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
    checkpoint_list(cache, checkpoint, op->sequence);
    checkpoint_index(cache, checkpoint);
    if (op->sequence) {
        residency_reset(cache, op->sequence, checkpoint);
    } else if (!checkpoint->indexed) {
        checkpoint_drop(cache, checkpoint);
        return RECURD_OK;
    }
    return saving_start_checkpoint(cache, checkpoint, op->sequence ? FILE_SAVE : FILE_PREFIX, NULL,
                                   &op->error);
}

static void end(struct cache_op *op)
{
    struct import_file *self = op->state;
    stored_close(&self->stored);
    if (self->disk_file)
        state_dir_discard(&op->cache->state_dir, self->disk_file, FILE_GONE);
    if (op->sequence)
        cache_op_delete_if_failed(op, op->sequence);
}

recurd_status cache_import_file(struct cache *cache, struct model *model, const char *id,
                                struct disk_file *disk_file, const struct cache_args *args,
                                struct error *error)
{
    static cache_op_step_fn *const steps[] = {
        cache_op_await_turn, start_reading, describe, count_file, verify, enlist, NULL};
    static const struct cache_op_plan plans[] = {{steps + 1, end}, {steps, end, true}};
    struct sequence *sequence = NULL;
    struct error absent;
    if (cache->stopping || model->undefined)
        return error_set(error, RECURD_UNAVAILABLE,
                         "the daemon is stopping, or the model has gone");
    if (id && cache_find(cache, model->tenant, id, &sequence, &absent) == RECURD_OK)
        return error_set(error, RECURD_CONFLICT, "a sequence of that id was made here meanwhile");
    if (id && cache_create(cache, model, id, &sequence, error))
        return error->status;
    struct import_file *self = calloc(1, sizeof *self);
    struct cache_op *op =
        self ? cache_op_start(cache, &plans[id != NULL], sequence, args, error) : NULL;
    if (!op) {
        free(self);
        if (sequence)
            cache_delete(cache, sequence);
        return error_set(error, RECURD_NO_MEMORY, "no memory to take in a state file");
    }
    *self = (struct import_file){disk_file, state_dir_file_name(disk_file->number, FILE_SCRATCH)};
    op->state = self;
    op->model = model_retain(model);
    return RECURD_OK;
}

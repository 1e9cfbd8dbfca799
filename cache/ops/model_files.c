#include "cache/ops/model_files.h"

#include "cache/disk/model_file.h"
#include "cache/engine/copy.h"
#include "cache/engine/evict.h"
#include "cache/engine/sweep.h"
#include "cache/objects/registry.h"

#include <errno.h>
#include <stdlib.h>

enum {
    MOST_OF_STATE = 4
};

/* The thread leaves only those that are missing. */
struct checked {
    size_t count;
    struct disk_file *files[];
};

static void list_files(struct cache_op *op)
{
    struct checked *self = op->state;
    struct disk_file **files = self->files;
    size_t count = 0;
    for (; count < MODEL_FILES; count++)
        files[count] = op->model->disk_files[count];
    if (op->checkpoint->file && op->checkpoint->file->is_link)
        files[count++] = op->checkpoint->file;
    for (struct disk_file *file = LIST_FIRST(&op->snapshot->files);
         file && count < MODEL_FILES + MOST_OF_STATE; file = LIST_NEXT(file, siblings))
        files[count++] = file;
    FOR_EACH_PAGE (page, op->snapshot)
        if (count < self->count)
            files[count++] = LIST_FIRST(&page->files);
}

static recurd_status look_for_files(struct cache_op *op, struct error *error)
{
    (void)error;
    const struct cache_io *io = &op->cache->io;
    struct disk_file **files = ((struct checked *)op->state)->files;
    for (size_t i = 0; i < ((struct checked *)op->state)->count; i++) {
        if (!files[i])
            continue;
        const struct file_name name = state_dir_file_name(files[i]->number, files[i]->role);
        const int failure = io->open(io->context, name.text, &(size_t){0});
        if (!failure)
            io->close(io->context);
        files[i] = failure == ENOENT ? files[i] : NULL;
    }
    return RECURD_OK;
}

static void forget_missing(struct cache_op *op)
{
    struct cache *cache = op->cache;
    for (size_t i = 0; i < ((struct checked *)op->state)->count; i++) {
        struct disk_file *file = ((struct checked *)op->state)->files[i];
        if (!file || file->wanted >= FILE_DAMAGED)
            continue;
        cache_warn(cache, "%s has been removed from the state directory",
                   state_dir_file_name(file->number, file->role).text);
        if (i < MODEL_FILES) {
            op->model->disk_files[i] = NULL;
            state_dir_rename(&cache->state_dir, file, FILE_GONE);
        } else if (file->is_link) {
            checkpoint_set_file(cache, op->checkpoint, NULL, FILE_SCRATCH);
        } else {
            checkpoint_discard_file(cache, file, FILE_GONE);
        }
    }
}

recurd_status model_files_check(struct cache_op *op)
{
    size_t count = MODEL_FILES + MOST_OF_STATE;
    FOR_EACH_PAGE (page, op->snapshot)
        count++;
    struct checked *self = op->state = calloc(1, sizeof *self + count * sizeof(struct disk_file *));
    if (!self)
        return error_set(&op->error, RECURD_NO_MEMORY, "no memory to check the files");
    self->count = count;
    return cache_op_call(
        op, (struct thread_call){IO_THREAD_DISK, look_for_files, forget_missing, list_files});
}

static recurd_status write_file(struct cache_op *op, struct error *error)
{
    return model_file_write(op->cache, op->model, op->file->number, error);
}

static void keep_file(struct cache_op *op)
{
    op->model->writing = false;
    op->cache->state_dir.unwritten_bytes -= op->file->bytes;
    if (op->error.status || op->model->undefined) {
        cache_op_discard_file(op);
        return;
    }
    *model_file_vacancy(op->model) = op->file;
    op->file = NULL;
}

/* The files are written whatever the budget, but a file system that is full needs room made. */
recurd_status model_files_write(struct cache_op *op)
{
    struct cache *cache = op->cache;
    struct model *model = op->model;
    const size_t bytes = model_file_bytes(model);
    if (model->writing)
        return CACHE_WAIT;
    if (!model_file_vacancy(model) || model->undefined)
        return RECURD_OK;
    if (evict_for_real_space(op, bytes + IO_ALIGNMENT))
        return copy_then_repeat(sweep_names(op));
    op->file = state_dir_add(&cache->state_dir, 0, FILE_SCRATCH, bytes, &op->error);
    if (!op->file)
        return op->error.status;
    cache->state_dir.unwritten_bytes += op->file->bytes;
    op->file->synced = true;
    model->writing = true;
    return copy_then_repeat(
        cache_op_call(op, (struct thread_call){IO_THREAD_DISK, write_file, keep_file}));
}

void model_files_name(struct cache *cache, struct model *model)
{
    for (size_t i = 0; i < MODEL_FILES; i++)
        if (model->disk_files[i])
            state_dir_rename(&cache->state_dir, model->disk_files[i], FILE_MODEL);
}

static recurd_status name_files(struct cache_op *op)
{
    model_files_name(op->cache, op->model);
    return RECURD_OK;
}

recurd_status cache_store_model(struct cache *cache, struct model *model,
                                const struct cache_args *args, struct error *error)
{
    static cache_op_step_fn *const steps[] = {model_files_write, sweep_pending_deletes, name_files,
                                              sweep_durably, NULL};
    static const struct cache_op_plan plans[] = {{steps}, {steps + 4}};
    const struct disk_file *last = model->disk_files[MODEL_FILES - 1];
    const bool is_done = !cache->config.has_state_dir || (last && last->role == FILE_MODEL);
    struct cache_op *op = cache_op_start(cache, &plans[is_done], NULL, args, error);
    if (op)
        op->model = model_retain(model);
    return cache_op_started(op, error);
}

recurd_status cache_undefine(struct cache *cache, struct model *model,
                             const struct cache_args *args, struct error *error)
{
    static cache_op_step_fn *const steps[] = {sweep_durably, NULL};
    static const struct cache_op_plan plan = {steps};
    if (model->sequences > 0 || model->requests > 0)
        return error_set(error, RECURD_CONFLICT,
                         "model \"%.128s\" is in use; delete its sequences first", model->name);
    if (!cache_op_start(cache, &plan, NULL, args, error))
        return error->status;
    registry_forget_model(cache, model);
    return RECURD_OK;
}

#include "cache/engine/sweep.h"

#include <errno.h>

static int sync_file(const struct cache_io *io, const char *name)
{
    size_t bytes = 0;
    int failure = io->open(io->context, name, &bytes);
    if (!failure) {
        failure = io->sync(io->context);
        io->close(io->context);
    }
    return failure;
}

static bool outlasts_restart(enum file_role role)
{
    return role > FILE_SCRATCH && role != FILE_DAMAGED && role != FILE_GONE;
}

static recurd_status sweep_one(const struct cache_io *io, struct disk_file *file,
                               struct error *error)
{
    const struct file_name from = state_dir_file_name(file->number, file->role);
    const enum file_role to = file->swept_to;
    if (outlasts_restart(to) && !file->synced) {
        if (state_dir_failure(sync_file(io, from.text), "sync", from.text, error))
            return error->status;
        file->synced = true;
    }
    int failure = to == FILE_GONE ? io->remove(io->context, from.text)
                                  : io->rename(io->context, from.text,
                                               state_dir_file_name(file->number, to).text);
    if (failure == ENOENT && !outlasts_restart(to))
        failure = 0;
    if (failure == ENOENT) /* someone else has removed it, so it is as good as lost */
        file->synced = false;
    if (!failure)
        file->reached = to;
    return state_dir_failure(failure, to == FILE_GONE ? "remove" : "rename", from.text, error);
}

static recurd_status sweep(struct cache_op *op, struct error *error)
{
    const struct cache_io *io = &op->cache->io;
    const struct state_dir *state_dir = &op->cache->state_dir;
    recurd_status status = RECURD_OK;
    struct disk_file *file = NULL;
    STAILQ_FOREACH (file, &state_dir->sweeping, stale_link)
        if (file->swept_to != file->role && sweep_one(io, file, error))
            status = error->status;
    if (status || !state_dir->syncs)
        return status;
    return state_dir_failure(io->sync_folder(io->context), "sync", "the state directory", error);
}

static void take_in(struct state_dir *state_dir, struct disk_file *file)
{
    file->role = file->reached;
    file->listed = false;

    /* A second sync may succeed although the bytes are lost, so this file stays scratch. */
    if (outlasts_restart(file->swept_to) && !file->synced) {
        file->doubtful = true;
        if (file->wanted < FILE_DAMAGED)
            file->wanted = FILE_SCRATCH;
    }
    if (file->role >= FILE_DAMAGED)
        state_dir_forget(state_dir, file);
    else
        state_dir_rename(state_dir, file, file->wanted);
}

static void on_complete(struct cache_op *op)
{
    struct state_dir *state_dir = &op->cache->state_dir;
    for (struct disk_file *file = STAILQ_FIRST(&state_dir->sweeping), *next; file; file = next) {
        next = STAILQ_NEXT(file, stale_link);
        take_in(state_dir, file);
    }
    STAILQ_INIT(&state_dir->sweeping);
    state_dir->in_sweep = false;
    state_dir->unsynced = !state_dir->syncs || op->error.status;
    state_dir->pending_deletes |= state_dir->syncing_deletes && op->error.status;
}

static recurd_status start_sweep(struct cache_op *op, bool durable)
{
    struct state_dir *state_dir = &op->cache->state_dir;
    if (state_dir->in_sweep)
        return CACHE_WAIT;
    state_dir->syncing_deletes = durable && state_dir->pending_deletes;
    state_dir->pending_deletes &= !durable;
    if (STAILQ_EMPTY(&state_dir->stale) && !(durable && state_dir->unsynced))
        return RECURD_OK;

    struct disk_file *file = NULL;
    STAILQ_CONCAT(&state_dir->sweeping, &state_dir->stale);
    STAILQ_FOREACH (file, &state_dir->sweeping, stale_link) {
        file->swept_to = file->wanted;
        file->reached = file->role;
    }
    state_dir->in_sweep = true;
    state_dir->syncs = durable;
    return cache_op_call(op, (struct thread_call){IO_THREAD_DISK, sweep, on_complete});
}

recurd_status sweep_names(struct cache_op *op)
{
    return start_sweep(op, false);
}

recurd_status sweep_durably(struct cache_op *op)
{
    return start_sweep(op, true);
}

recurd_status sweep_pending_deletes(struct cache_op *op)
{
    const struct state_dir *state_dir = &op->cache->state_dir;
    if (state_dir->in_sweep && state_dir->syncing_deletes)
        return CACHE_WAIT;
    return state_dir->pending_deletes ? start_sweep(op, true) : RECURD_OK;
}

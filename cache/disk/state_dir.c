#include "cache/disk/state_dir.h"

#include "cache/engine/cache_op.h"
#include "protocol/base/size.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char *const endings[FILE_GONE] = {
    [FILE_SCRATCH] = "scratch",       [FILE_PREFIX] = "prefix.safetensors",
    [FILE_KEPT] = "kept.safetensors", [FILE_AUTO] = "auto.safetensors",
    [FILE_SAVE] = "save.safetensors", [FILE_MODEL] = "model",
    [FILE_DAMAGED] = "damaged",
};

struct file_name state_dir_file_name(uint64_t number, enum file_role role)
{
    struct file_name name;
    snprintf(name.text, sizeof name.text, "%012" PRIu64 ".%s", number, endings[role]);
    return name;
}

bool state_dir_read_name(const char *name, uint64_t *number, enum file_role *role)
{
    *number = strtoull(name, NULL, 10);
    for (*role = 0; *number > 0 && *number <= INT64_MAX && *role < FILE_GONE; ++*role)
        if (strcmp(name, state_dir_file_name(*number, *role).text) == 0)
            return true;
    return false;
}

recurd_status state_dir_failure(int failure, const char *verb, const char *name,
                                struct error *error)
{
    if (failure == 0)
        return RECURD_OK;
    if (failure == ENOSPC || failure == EDQUOT || failure == EFBIG)
        return error_set(error, RECURD_FULL,
                         "the disk is full: cannot %s %s: %s; free some space, or delete sequences",
                         verb, name, strerror(failure));
    return error_set(error, RECURD_STORAGE, "cannot %s %s: %s", verb, name, strerror(failure));
}

struct disk_file *state_dir_add(struct state_dir *state_dir, uint64_t number, enum file_role role,
                                size_t bytes, struct error *error)
{
    struct disk_file *disk_file = malloc(sizeof *disk_file);
    if (!disk_file) {
        error_set(error, RECURD_NO_MEMORY, "no memory to keep track of a file");
        return NULL;
    }
    *disk_file = (struct disk_file){.number = number ? number : ++state_dir->latest_number,
                                    .role = role,
                                    .wanted = role,
                                    .synced = role != FILE_SCRATCH};
    state_dir->file_count++;
    state_dir_resize(state_dir, disk_file, bytes);
    return disk_file;
}

void state_dir_resize(struct state_dir *state_dir, struct disk_file *disk_file, size_t bytes)
{
    state_dir->used_bytes -= disk_file->bytes;
    disk_file->bytes = size_round_up(bytes, IO_ALIGNMENT);
    state_dir->used_bytes += disk_file->bytes;
}

void state_dir_attach(struct disk_file *disk_file, struct snapshot *snapshot)
{
    disk_file->snapshot = snapshot;
    LIST_INSERT_HEAD(&snapshot->disk_files, disk_file, snapshot_link);
}

void state_dir_rename(struct state_dir *state_dir, struct disk_file *disk_file, enum file_role role)
{
    disk_file->wanted = role;
    if (!disk_file->listed && disk_file->role != role) {
        disk_file->listed = true;
        STAILQ_INSERT_TAIL(&state_dir->stale, disk_file, stale_link);
    }
}

void state_dir_discard(struct state_dir *state_dir, struct disk_file *disk_file,
                       enum file_role role)
{
    if (disk_file->snapshot)
        LIST_REMOVE(disk_file, snapshot_link);
    disk_file->snapshot = NULL;
    state_dir_rename(state_dir, disk_file, role);
}

static void forget(struct state_dir *state_dir, struct disk_file *disk_file)
{
    state_dir->used_bytes -= disk_file->bytes;
    state_dir->file_count--;
    free(disk_file);
}

void state_dir_destroy(struct state_dir *state_dir)
{
    for (struct disk_file *disk_file = STAILQ_FIRST(&state_dir->stale), *next; disk_file;
         disk_file = next) {
        next = STAILQ_NEXT(disk_file, stale_link);
        forget(state_dir, disk_file);
    }
}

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
    return role > FILE_SCRATCH && role < FILE_DAMAGED;
}

static recurd_status sweep_one(const struct cache_io *io, struct disk_file *disk_file,
                               struct error *error)
{
    const struct file_name from = state_dir_file_name(disk_file->number, disk_file->role);
    const enum file_role to = disk_file->swept_to;
    if (outlasts_restart(to) && !disk_file->synced) {
        if (state_dir_failure(sync_file(io, from.text), "sync", from.text, error))
            return error->status;
        disk_file->synced = true;
    }
    int failure = to == FILE_GONE ? io->remove(io->context, from.text)
                                  : io->rename(io->context, from.text,
                                               state_dir_file_name(disk_file->number, to).text);
    if (failure == ENOENT && !outlasts_restart(to))
        failure = 0;
    if (!failure)
        disk_file->reached = to;
    return state_dir_failure(failure, to == FILE_GONE ? "remove" : "rename", from.text, error);
}

/* One file that fails does not hold up the others. */
static recurd_status sweep(struct cache_op *op, struct error *error)
{
    const struct cache_io *io = &op->cache->io;
    const struct state_dir *state_dir = &op->cache->state_dir;
    recurd_status status = RECURD_OK;
    struct disk_file *disk_file = NULL;
    STAILQ_FOREACH (disk_file, &state_dir->sweeping, stale_link)
        if (disk_file->swept_to != disk_file->role && sweep_one(io, disk_file, error))
            status = error->status;
    if (status || !state_dir->syncs)
        return status;
    return state_dir_failure(io->sync_folder(io->context), "sync", "the state directory", error);
}

static void take_in(struct state_dir *state_dir, struct disk_file *disk_file)
{
    disk_file->role = disk_file->reached;
    disk_file->listed = false;

    /* A second sync may succeed although the bytes are lost, so this file stays scratch. */
    if (outlasts_restart(disk_file->swept_to) && !disk_file->synced) {
        disk_file->doubtful = true;
        if (outlasts_restart(disk_file->wanted))
            disk_file->wanted = FILE_SCRATCH;
    }
    if (disk_file->role >= FILE_DAMAGED)
        forget(state_dir, disk_file);
    else
        state_dir_rename(state_dir, disk_file, disk_file->wanted);
}

static void on_complete(struct cache_op *op)
{
    struct state_dir *state_dir = &op->cache->state_dir;
    for (struct disk_file *disk_file = STAILQ_FIRST(&state_dir->sweeping), *next; disk_file;
         disk_file = next) {
        next = STAILQ_NEXT(disk_file, stale_link);
        take_in(state_dir, disk_file);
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

    struct disk_file *disk_file = NULL;
    STAILQ_CONCAT(&state_dir->sweeping, &state_dir->stale);
    STAILQ_FOREACH (disk_file, &state_dir->sweeping, stale_link) {
        disk_file->swept_to = disk_file->wanted;
        disk_file->reached = disk_file->role;
    }
    state_dir->in_sweep = true;
    state_dir->syncs = durable;
    return io_request_start(op, (struct io_request){IO_THREAD_DISK, sweep, on_complete});
}

recurd_status state_dir_sweep(struct cache_op *op)
{
    return start_sweep(op, false);
}

recurd_status state_dir_sweep_durably(struct cache_op *op)
{
    return start_sweep(op, true);
}

recurd_status state_dir_sync_pending_deletes(struct cache_op *op)
{
    const struct state_dir *state_dir = &op->cache->state_dir;
    if (state_dir->in_sweep && state_dir->syncing_deletes)
        return CACHE_WAIT;
    return state_dir->pending_deletes ? start_sweep(op, true) : RECURD_OK;
}

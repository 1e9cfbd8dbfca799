#include "cache/disk/state_dir.h"

#include "cache/engine/cache_op.h"
#include "protocol/base/size.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char *const endings[RECORD_GONE] = {
    [RECORD_SCRATCH] = "scratch",       [RECORD_PREFIX] = "prefix.safetensors",
    [RECORD_KEPT] = "kept.safetensors", [RECORD_AUTO] = "auto.safetensors",
    [RECORD_SAVE] = "save.safetensors", [RECORD_MODEL] = "model",
    [RECORD_DAMAGED] = "damaged",
};

struct record_name folder_name(uint64_t number, enum record_role role)
{
    struct record_name name;
    snprintf(name.text, sizeof name.text, "%012" PRIu64 ".%s", number, endings[role]);
    return name;
}

bool folder_read_name(const char *name, uint64_t *number, enum record_role *role)
{
    *number = strtoull(name, NULL, 10);
    for (*role = 0; *number > 0 && *number <= INT64_MAX && *role < RECORD_GONE; ++*role)
        if (strcmp(name, folder_name(*number, *role).text) == 0)
            return true;
    return false;
}

recurd_status folder_failure(int failure, const char *verb, const char *name, struct error *error)
{
    if (failure == 0)
        return RECURD_OK;
    if (failure == ENOSPC || failure == EDQUOT || failure == EFBIG)
        return error_set(error, RECURD_FULL,
                         "the disk is full: cannot %s %s: %s; free some space, or delete sequences",
                         verb, name, strerror(failure));
    return error_set(error, RECURD_STORAGE, "cannot %s %s: %s", verb, name, strerror(failure));
}

struct record *folder_add(struct folder *folder, uint64_t number, enum record_role role,
                          size_t bytes, struct error *error)
{
    struct record *record = malloc(sizeof *record);
    if (!record) {
        error_set(error, RECURD_NO_MEMORY, "no memory to keep track of a file");
        return NULL;
    }
    *record = (struct record){.number = number ? number : ++folder->latest_number,
                              .role = role,
                              .wanted = role,
                              .synced = role != RECORD_SCRATCH};
    folder->file_count++;
    folder_resize(folder, record, bytes);
    return record;
}

void folder_resize(struct folder *folder, struct record *record, size_t bytes)
{
    folder->used_bytes -= record->bytes;
    record->bytes = size_round_up(bytes, IO_ALIGNMENT);
    folder->used_bytes += record->bytes;
}

void folder_attach(struct record *record, struct image *image)
{
    record->image = image;
    LIST_INSERT_HEAD(&image->records, record, image_link);
}

void folder_rename(struct folder *folder, struct record *record, enum record_role role)
{
    record->wanted = role;
    if (!record->listed && record->role != role) {
        record->listed = true;
        STAILQ_INSERT_TAIL(&folder->stale, record, stale_link);
    }
}

void folder_discard(struct folder *folder, struct record *record, enum record_role role)
{
    if (record->image)
        LIST_REMOVE(record, image_link);
    record->image = NULL;
    folder_rename(folder, record, role);
}

static void forget(struct folder *folder, struct record *record)
{
    folder->used_bytes -= record->bytes;
    folder->file_count--;
    free(record);
}

void folder_destroy(struct folder *folder)
{
    for (struct record *record = STAILQ_FIRST(&folder->stale), *next; record; record = next) {
        next = STAILQ_NEXT(record, stale_link);
        forget(folder, record);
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

static bool outlasts_restart(enum record_role role)
{
    return role > RECORD_SCRATCH && role < RECORD_DAMAGED;
}

static recurd_status sweep_one(const struct cache_io *io, struct record *record,
                               struct error *error)
{
    const struct record_name from = folder_name(record->number, record->role);
    const enum record_role to = record->swept_to;
    if (outlasts_restart(to) && !record->synced) {
        if (folder_failure(sync_file(io, from.text), "sync", from.text, error))
            return error->status;
        record->synced = true;
    }
    int failure = to == RECORD_GONE
                      ? io->remove(io->context, from.text)
                      : io->rename(io->context, from.text, folder_name(record->number, to).text);
    if (failure == ENOENT && !outlasts_restart(to))
        failure = 0;
    if (!failure)
        record->reached = to;
    return folder_failure(failure, to == RECORD_GONE ? "remove" : "rename", from.text, error);
}

/* One file that fails does not hold up the others. */
static recurd_status sweep(struct errand *errand, struct error *error)
{
    const struct cache_io *io = &errand->cache->io;
    const struct folder *folder = &errand->cache->folder;
    recurd_status status = RECURD_OK;
    struct record *record = NULL;
    STAILQ_FOREACH (record, &folder->sweeping, stale_link)
        if (record->swept_to != record->role && sweep_one(io, record, error))
            status = error->status;
    if (status || !folder->syncs)
        return status;
    return folder_failure(io->sync_folder(io->context), "sync", "the state directory", error);
}

static void take_in(struct folder *folder, struct record *record)
{
    record->role = record->reached;
    record->listed = false;

    /* A second sync may succeed although the bytes are lost, so this file stays scratch. */
    if (outlasts_restart(record->swept_to) && !record->synced) {
        record->doubtful = true;
        if (outlasts_restart(record->wanted))
            record->wanted = RECORD_SCRATCH;
    }
    if (record->role >= RECORD_DAMAGED)
        forget(folder, record);
    else
        folder_rename(folder, record, record->wanted);
}

static void land(struct errand *errand)
{
    struct folder *folder = &errand->cache->folder;
    for (struct record *record = STAILQ_FIRST(&folder->sweeping), *next; record; record = next) {
        next = STAILQ_NEXT(record, stale_link);
        take_in(folder, record);
    }
    STAILQ_INIT(&folder->sweeping);
    folder->in_sweep = false;
    folder->unsynced = !folder->syncs || errand->error.status;
    folder->owed |= folder->paying && errand->error.status;
}

static recurd_status start_sweep(struct errand *errand, bool durable)
{
    struct folder *folder = &errand->cache->folder;
    if (folder->in_sweep)
        return CACHE_WAIT;
    folder->paying = durable && folder->owed;
    folder->owed &= !durable;
    if (STAILQ_EMPTY(&folder->stale) && !(durable && folder->unsynced))
        return RECURD_OK;

    struct record *record = NULL;
    STAILQ_CONCAT(&folder->sweeping, &folder->stale);
    STAILQ_FOREACH (record, &folder->sweeping, stale_link) {
        record->swept_to = record->wanted;
        record->reached = record->role;
    }
    folder->in_sweep = true;
    folder->syncs = durable;
    return move_start(errand, (struct move){IO_THREAD_DISK, sweep, land});
}

recurd_status folder_sweep(struct errand *errand)
{
    return start_sweep(errand, false);
}

recurd_status folder_sweep_durably(struct errand *errand)
{
    return start_sweep(errand, true);
}

recurd_status folder_pay_debt(struct errand *errand)
{
    const struct folder *folder = &errand->cache->folder;
    if (folder->in_sweep && folder->paying)
        return CACHE_WAIT;
    return folder->owed ? start_sweep(errand, true) : RECURD_OK;
}

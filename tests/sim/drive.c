#include "tests/sim/drive.h"

#include "protocol/base/size.h"

#include <assert.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    SECTOR_BYTES = 512
};

static void release(struct inode *inode)
{
    if (inode && --inode->references == 0) {
        free(inode->data);
        free(inode);
    }
}

static size_t place_of(const struct drive_folder *folder, const char *name)
{
    size_t place = 0;
    while (place < folder->count && strcmp(folder->entries[place].name, name) != 0)
        place++;
    return place;
}

static void apply(struct drive_folder *folder, const struct drive_change *change)
{
    if (change->to.inode) {
        assert(folder->count < DRIVE_MAX_FILES);
        change->to.inode->references++;
    }
    const char *const names[] = {change->from, change->to.name};
    for (size_t i = 0; i < 2; i++) {
        const size_t place = place_of(folder, names[i]);
        if (place < folder->count) {
            release(folder->entries[place].inode);
            folder->entries[place] = folder->entries[--folder->count];
        }
    }
    if (change->to.inode)
        folder->entries[folder->count++] = change->to;
}

static void change(struct drive *drive, const char *from, const char *to, struct inode *inode)
{
    struct drive_change *changes =
        reallocarray(drive->changes, drive->change_count + 1, sizeof *changes);
    assert(changes);
    drive->changes = changes;
    struct drive_change *made = &changes[drive->change_count++];
    snprintf(made->from, sizeof made->from, "%s", from);
    snprintf(made->to.name, sizeof made->to.name, "%s", to);
    made->to.inode = inode;
    if (inode)
        inode->references++;
    apply(&drive->now, made);
}

/* A file has one name at a time, whichever of its renames have reached the disk. */
static void settle(struct drive *drive, bool all)
{
    for (size_t i = 0; i < drive->change_count; i++) {
        struct drive_change *made = &drive->changes[i];
        const bool reached = all || rng_one_in(drive->rng, 2);
        for (size_t j = 0; reached && made->to.inode && j < drive->safe.count; j++)
            if (drive->safe.entries[j].inode == made->to.inode)
                memcpy(made->from, drive->safe.entries[j].name, sizeof made->from);
        if (reached)
            apply(&drive->safe, made);
        release(made->to.inode);
    }
    drive->change_count = 0;
}

static void empty(struct drive_folder *folder)
{
    while (folder->count > 0)
        release(folder->entries[--folder->count].inode);
}

static void tear(struct rng *rng, struct inode *inode)
{
    if (rng_one_in(rng, 3))
        inode->bytes = (size_t)rng_below(rng, (int64_t)inode->bytes + 1);
    for (size_t offset = 0; offset < inode->bytes; offset += SECTOR_BYTES)
        if (rng_one_in(rng, 8))
            memset(inode->data + offset, 0, size_min(SECTOR_BYTES, inode->bytes - offset));
}

void drive_lose_power(struct drive *drive)
{
    settle(drive, false);
    empty(&drive->now);
    for (size_t i = 0; i < drive->safe.count; i++) {
        struct inode *inode = drive->safe.entries[i].inode;
        if (!inode->synced)
            tear(drive->rng, inode);
        inode->synced = true;
        inode->references++;
        drive->now.entries[drive->now.count++] = drive->safe.entries[i];
    }
}

void drive_destroy(struct drive *drive)
{
    settle(drive, true);
    empty(&drive->now);
    empty(&drive->safe);
    free(drive->changes);
}

struct inode *drive_find(const struct drive *drive, const char *name)
{
    const size_t place = place_of(&drive->now, name);
    return place < drive->now.count ? drive->now.entries[place].inode : NULL;
}

size_t drive_used_bytes(const struct drive *drive)
{
    size_t bytes = 0;
    for (size_t i = 0; i < drive->now.count; i++)
        if (!strstr(drive->now.entries[i].name, ".damaged"))
            bytes += size_round_up(drive->now.entries[i].inode->bytes, IO_ALIGNMENT);
    return bytes;
}

bool drive_fails(struct drive *drive)
{
    const struct faults *faults = &drive->faults;
    const bool fails = ++drive->calls == faults->failing_call || drive->dead ||
                       (faults->failure_odds > 0 && rng_one_in(drive->rng, faults->failure_odds));
    drive->failures += fails;
    return fails;
}

static bool write_fails(struct drive *drive)
{
    drive->dead |= ++drive->writes == drive->faults.fatal_write;
    return drive_fails(drive);
}

static int open_file(void *context, const char *name, size_t *bytes)
{
    struct drive *drive = context;
    assert(!drive->open);
    if (drive_fails(drive))
        return EIO;
    drive->open = drive_find(drive, name);
    *bytes = drive->open ? drive->open->bytes : 0;
    return drive->open ? 0 : ENOENT;
}

static size_t free_bytes(void *context)
{
    const struct drive *drive = context;
    return drive->capacity_bytes - size_min(drive->capacity_bytes, drive_used_bytes(drive));
}

static struct inode *add_file(struct drive *drive, const char *name, size_t bytes)
{
    struct inode *inode = malloc(sizeof *inode);
    assert(inode);
    *inode = (struct inode){calloc(1, bytes), bytes, ++drive->inodes};
    change(drive, "", name, inode);
    return inode;
}

static int create_file(void *context, const char *name, size_t bytes)
{
    struct drive *drive = context;
    assert(!drive->open && !drive_find(drive, name));
    if (write_fails(drive) || size_round_up(bytes, IO_ALIGNMENT) > free_bytes(drive))
        return ENOSPC;
    drive->open = add_file(drive, name, bytes);
    return 0;
}

static int open_handle(void *context, const char *name, bool creates, int *file)
{
    struct drive *drive = context;
    struct inode *inode = creates ? add_file(drive, name, 1) : drive_find(drive, name);
    if (!inode)
        return ENOENT;
    for (*file = 0; drive->handles[*file]; ++*file)
        assert(*file + 1 < DRIVE_MAX_HANDLES);
    drive->handles[*file] = inode;
    inode->references++;
    return 0;
}

static void close_handle(void *context, int file)
{
    struct drive *drive = context;
    release(drive->handles[file]);
    drive->handles[file] = NULL;
}

void drive_close_handles(struct drive *drive)
{
    for (int file = 0; file < DRIVE_MAX_HANDLES; file++)
        close_handle(drive, file);
}

/* The bytes move when it is finished, so that a buffer which is reused too soon shows. */
static void start(struct drive *drive, const void *buffer, size_t bytes, size_t offset)
{
    assert(!drive->started.to && bytes > 0 && offset + bytes <= drive->open->bytes);
    assert((uintptr_t)buffer % IO_ALIGNMENT == 0 && offset % IO_ALIGNMENT == 0);
    drive->started.bytes = bytes;
}

static int start_read(void *context, void *buffer, size_t bytes, size_t offset)
{
    struct drive *drive = context;
    start(drive, buffer, bytes, offset);
    if (drive_fails(drive))
        return EIO;
    drive->started.to = memset(buffer, 0xee, bytes);
    drive->started.from = drive->open->data + offset;
    return 0;
}

static int start_write(void *context, const void *buffer, size_t bytes, size_t offset)
{
    struct drive *drive = context;
    start(drive, buffer, bytes, offset);
    if (write_fails(drive))
        return ENOSPC;
    drive->started.to = drive->open->data + offset;
    drive->started.from = buffer;
    drive->open->synced = false;
    return 0;
}

static int finish(void *context)
{
    struct drive *drive = context;
    char *to = drive->started.to;
    drive->started.to = NULL;
    if (to && drive_fails(drive))
        return EIO;
    if (to)
        memcpy(to, drive->started.from, drive->started.bytes);
    return 0;
}

static int sync_file(void *context)
{
    struct drive *drive = context;
    assert(!drive->started.to);
    const bool fails = write_fails(drive);
    drive->open->forsaken |= fails;
    drive->open->synced |= !drive->open->forsaken && !drive->faults.ignores_file_syncs;
    return fails ? EIO : 0;
}

static int close_file(void *context)
{
    struct drive *drive = context;
    assert(drive->open && !drive->started.to);
    drive->open = NULL;
    return drive_fails(drive) ? EIO : 0;
}

static int move_file(struct drive *drive, const char *from, const char *to)
{
    if (write_fails(drive))
        return EIO;
    struct inode *inode = drive_find(drive, from);
    if (inode)
        change(drive, from, to, to[0] ? inode : NULL);
    return inode ? 0 : ENOENT;
}

static int rename_file(void *context, const char *from, const char *to)
{
    return move_file(context, from, to);
}

static int remove_file(void *context, const char *name)
{
    return move_file(context, name, "");
}

static int sync_folder(void *context)
{
    struct drive *drive = context;
    if (write_fails(drive))
        return EIO;
    if (!drive->faults.ignores_folder_syncs)
        settle(drive, true);
    return 0;
}

static int list(void *context, io_visit_fn *visit, void *argument)
{
    struct drive *drive = context;
    int failure = drive_fails(drive) ? EIO : 0;
    for (size_t i = 0; !failure && i < drive->now.count; i++)
        failure = visit(argument, drive->now.entries[i].name);
    return failure;
}

void drive_serve(struct cache_io *io)
{
    *io = (struct cache_io){.open = open_file,
                            .create = create_file,
                            .start_read = start_read,
                            .start_write = start_write,
                            .finish = finish,
                            .sync = sync_file,
                            .close = close_file,
                            .rename = rename_file,
                            .remove = remove_file,
                            .sync_folder = sync_folder,
                            .list = list,
                            .free_bytes = free_bytes,
                            .open_handle = open_handle,
                            .close_handle = close_handle};
}

#include "cache/objects/state_dir.h"

#include "protocol/base/size.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char *const endings[FILE_GONE] = {
    [FILE_SCRATCH] = "scratch",
    [FILE_PREFIX] = "prefix.safetensors",
    [FILE_KEPT] = "kept.safetensors",
    [FILE_AUTO] = "auto.safetensors",
    [FILE_SAVE] = "save.safetensors",
    [FILE_RETIRED] = "retired.safetensors",
    [FILE_MODEL] = "model",
    [FILE_PAGE] = "page.safetensors",
    [FILE_DAMAGED] = "damaged",
    [FILE_SHARED] = "shared.safetensors",
    [FILE_OVERTAKEN] = "overtaken.safetensors",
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
    struct disk_file *file = malloc(sizeof *file);
    if (!file) {
        error_set(error, RECURD_NO_MEMORY, "no memory to keep track of a file");
        return NULL;
    }
    *file = (struct disk_file){.number = number ? number : ++state_dir->latest_number,
                               .role = role,
                               .wanted = role,
                               .synced = role != FILE_SCRATCH};
    state_dir->file_count++;
    state_dir_resize(state_dir, file, bytes);
    return file;
}

void state_dir_resize(struct state_dir *state_dir, struct disk_file *file, size_t bytes)
{
    state_dir->used_bytes -= file->bytes;
    file->bytes = size_round_up(bytes, IO_ALIGNMENT);
    state_dir->used_bytes += file->bytes;
}

static void want(struct state_dir *state_dir, struct disk_file *file, enum file_role role)
{
    if (role <= FILE_SHARED)
        role = LIST_EMPTY(&file->links) || file->doubtful ? FILE_SCRATCH : FILE_SHARED;
    file->wanted = role;
    if (!file->listed && file->role != role) {
        file->listed = true;
        STAILQ_INSERT_TAIL(&state_dir->stale, file, stale_link);
    }
}

void state_dir_link(struct state_dir *state_dir, struct disk_file *link, struct disk_file *base)
{
    link->is_link = true;
    link->base = base;
    LIST_INSERT_HEAD(&base->links, link, siblings);
    want(state_dir, base, base->wanted);
}

void state_dir_rename(struct state_dir *state_dir, struct disk_file *file, enum file_role role)
{
    if (role >= FILE_DAMAGED && file->wanted < FILE_DAMAGED) {
        state_dir->discarded_bytes += file->bytes;
        if (file->base) {
            LIST_REMOVE(file, siblings);
            want(state_dir, file->base, file->base->wanted);
        }
        file->base = NULL;
        struct disk_file *link = NULL;
        LIST_FOREACH (link, &file->links, siblings)
            link->base = NULL;
        LIST_INIT(&file->links);
    }
    want(state_dir, file, role);
}

void state_dir_forget(struct state_dir *state_dir, struct disk_file *file)
{
    state_dir->used_bytes -= file->bytes;
    state_dir->discarded_bytes -= file->bytes;
    state_dir->file_count--;
    free(file);
}

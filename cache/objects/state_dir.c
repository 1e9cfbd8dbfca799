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

recurd_status state_dir_add_overtaken(struct state_dir *state_dir, const struct overtaken *record,
                                      struct error *error)
{
    const size_t text_bytes = strlen(record->tenant) + strlen(record->model) + strlen(record->id) +
                              strlen(record->salt) + 4;
    struct overtaken *kept = malloc(sizeof *kept + text_bytes);
    if (!kept)
        return error_set(error, RECURD_NO_MEMORY, "no memory to keep track of a file");
    *kept = *record;
    const char **const texts[] = {&kept->tenant, &kept->model, &kept->id, &kept->salt};
    char *text = (char *)(kept + 1);
    for (size_t i = 0; i < sizeof texts / sizeof *texts; i++) {
        const char *given = *texts[i];
        *texts[i] = text;
        text = stpcpy(text, given) + 1;
    }
    TAILQ_INSERT_TAIL(&state_dir->overtaken, kept, link);
    state_dir_rename(state_dir, kept->file, FILE_OVERTAKEN);
    return RECURD_OK;
}

void state_dir_drop_overtaken(struct state_dir *state_dir, struct overtaken *record)
{
    TAILQ_REMOVE(&state_dir->overtaken, record, link);
    state_dir_rename(state_dir, record->file, FILE_GONE);
    free(record);
}

static bool meets(const char *condition, const char *text)
{
    return !condition || strcmp(condition, text) == 0;
}

bool state_dir_erase_overtaken(struct state_dir *state_dir, const struct cache_filter *filter,
                               const char *id)
{
    const char *start = filter->id_prefix ? filter->id_prefix : "";
    bool erased = false;
    for (struct overtaken *each = TAILQ_FIRST(&state_dir->overtaken), *next; each; each = next) {
        next = TAILQ_NEXT(each, link);
        if (meets(filter->tenant, each->tenant) && meets(filter->model, each->model) &&
            meets(filter->salt, each->salt) && meets(id, each->id) &&
            strncmp(each->id, start, strlen(start)) == 0) {
            state_dir_drop_overtaken(state_dir, each);
            erased = true;
        }
    }
    state_dir->pending_deletes |= erased;
    return erased;
}

void state_dir_forget(struct state_dir *state_dir, struct disk_file *file)
{
    state_dir->used_bytes -= file->bytes;
    state_dir->discarded_bytes -= file->bytes;
    state_dir->file_count--;
    free(file);
}

#include "server/io/backup.h"

#include "cache/cache.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define FOLDER "backup"

enum {
    PATIENCE_MS = 60000
};

static DIR *open_folder(int parent, const char *name)
{
    const int folder = openat(parent, name, O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    DIR *stream = folder < 0 ? NULL : fdopendir(folder);
    if (folder >= 0 && !stream)
        close(folder);
    return stream;
}

/* The next of the daemon's own files that outlasts a restart; or NULL, with errno 0 at the end. */
static const char *next_name(DIR *folder)
{
    for (;;) {
        errno = 0;
        const struct dirent *entry = readdir(folder);
        uint64_t number;
        enum file_role role;
        if (!entry)
            return NULL;
        if (state_dir_read_name(entry->d_name, &number, &role) && role != FILE_SCRATCH &&
            role != FILE_DAMAGED)
            return entry->d_name;
    }
}

static void close_file(struct backup *backup)
{
    if (backup->file >= 0)
        close(backup->file);
    backup->file = -1;
}

static void backup_discard(struct backup *backup)
{
    close_file(backup);
    if (backup->links)
        closedir(backup->links);
    backup->links = NULL;
    DIR *left = backup->state_dir < 0 ? NULL : open_folder(backup->state_dir, FOLDER);
    if (!left)
        return;
    for (const char *name; (name = next_name(left));)
        unlinkat(dirfd(left), name, 0);
    closedir(left);
    unlinkat(backup->state_dir, FOLDER, AT_REMOVEDIR);
}

static recurd_status fail(struct backup *backup, const char *verb, struct error *error)
{
    error_set(error, RECURD_STORAGE, "cannot %s the backup's files in the state directory: %s",
              verb, strerror(errno));
    backup_discard(backup);
    return RECURD_STORAGE;
}

recurd_status backup_link(struct backup *backup, struct error *error)
{
    backup_discard(backup);
    if (mkdirat(backup->state_dir, FOLDER, 0700) == 0)
        backup->links = open_folder(backup->state_dir, FOLDER);
    DIR *files = backup->links ? open_folder(backup->state_dir, ".") : NULL;
    if (!files)
        return fail(backup, "link", error);
    const char *name = next_name(files);
    while (name && linkat(backup->state_dir, name, dirfd(backup->links), name, 0) == 0)
        name = next_name(files);
    const recurd_status status = errno ? fail(backup, "link", error) : RECURD_OK;
    closedir(files);
    if (!status)
        rewinddir(backup->links);
    return status;
}

static recurd_status open_next(struct backup *backup, struct error *error)
{
    const char *name = next_name(backup->links);
    if (!name && errno)
        return fail(backup, "list", error);
    snprintf(backup->name, sizeof backup->name, "%s", name ? name : "");
    backup->offset = 0;
    if (!name) {
        backup_discard(backup);
        return RECURD_OK;
    }
    backup->file = openat(dirfd(backup->links), name, O_RDONLY | O_CLOEXEC);
    if (backup->file < 0 || unlinkat(dirfd(backup->links), name, 0) != 0)
        return fail(backup, "open", error);
    return RECURD_OK;
}

recurd_status backup_read(struct backup *backup, void *buffer, size_t *bytes, struct error *error)
{
    ssize_t length = 0;
    while (backup->links && length == 0) {
        if (backup->file < 0 && open_next(backup, error))
            return error->status;
        length = backup->file < 0 ? 0 : read(backup->file, buffer, *bytes);
        if (length < 0)
            return fail(backup, "read", error);
        if (length == 0)
            close_file(backup);
    }
    backup->offset += length;
    *bytes = (size_t)length;
    return RECURD_OK;
}

static void clean(uv_work_t *work)
{
    backup_discard(work->data);
}

static void on_cleaned(uv_work_t *work, int cancelled)
{
    (void)cancelled;
    backup_release(work->data);
}

static void on_expiry(uv_timer_t *timer)
{
    struct backup *backup = timer->data;
    backup->is_busy = true;
    uv_queue_work(timer->loop, &backup->cleaning, clean, on_cleaned);
}

void backup_init(struct backup *backup, uv_loop_t *loop, int state_dir)
{
    *backup = (struct backup){.state_dir = state_dir, .file = -1};
    uv_timer_init(loop, &backup->expiry);
    backup->expiry.data = backup->cleaning.data = backup;
    backup_discard(backup);
}

recurd_status backup_claim(struct backup *backup, struct error *error)
{
    if (backup->is_busy)
        return error_set(error, RECURD_BUSY, "another backup is under way; try again later");
    backup->is_busy = true;
    uv_timer_stop(&backup->expiry);
    return RECURD_OK;
}

void backup_release(struct backup *backup)
{
    backup->is_busy = false;
    if (backup->links)
        uv_timer_start(&backup->expiry, on_expiry, PATIENCE_MS, 0);
}

void backup_close(struct backup *backup)
{
    if (!backup->expiry.data)
        return;
    uv_timer_stop(&backup->expiry);
    while (backup->is_busy)
        uv_run(backup->expiry.loop, UV_RUN_ONCE);
    backup_discard(backup);
}

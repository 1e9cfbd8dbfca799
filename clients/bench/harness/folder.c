#include "clients/bench/harness/folder.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

recurd_status folder_create(struct folder *folder, const char *parent, struct error *error)
{
    snprintf(folder->path, sizeof folder->path, "%s/recurd-bench-XXXXXX", parent);
    if (mkdtemp(folder->path))
        return RECURD_OK;
    folder->path[0] = '\0';
    return error_set(error, RECURD_STORAGE, "cannot make a folder in %.300s: %s", parent,
                     strerror(errno));
}

void folder_remove(struct folder *folder)
{
    DIR *files = opendir(folder->path);
    if (!files)
        return;
    for (const struct dirent *entry; (entry = readdir(files));)
        unlinkat(dirfd(files), entry->d_name, 0);
    closedir(files);
    rmdir(folder->path);
    folder->path[0] = '\0';
}

void folder_drop_pages(const struct folder *folder)
{
    DIR *files = opendir(folder->path);
    if (!files)
        return;
    for (const struct dirent *entry; (entry = readdir(files));) {
        const int file = openat(dirfd(files), entry->d_name, O_RDONLY | O_CLOEXEC);
        if (file < 0)
            continue;
        /* Only clean pages can be dropped. */
        sync_file_range(file, 0, 0, SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER);
        posix_fadvise(file, 0, 0, POSIX_FADV_DONTNEED);
        close(file);
    }
    closedir(files);
}

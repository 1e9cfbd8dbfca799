#include "clients/bench/harness/socket_folder.h"

#include <dirent.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

recurd_status socket_folder_create(struct socket_folder *folder, struct error *error)
{
    struct socket_folder made = {"/tmp/recurd-bench-XXXXXX"};
    if (!mkdtemp(made.path))
        return error_set(error, RECURD_UNAVAILABLE, "cannot make a folder in /tmp: %s",
                         strerror(errno));
    *folder = made;
    return RECURD_OK;
}

void socket_folder_remove(struct socket_folder *folder)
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

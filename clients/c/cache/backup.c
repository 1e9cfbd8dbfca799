/*
 * Receives a backup into a draft folder beside its destination, syncs that, and renames it. After
 * a failure the draft is removed, so a folder under the name that was asked for is always complete.
 */
#include "clients/c/client.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define DRAFT_ENDING ".partial-XXXXXX"

struct copy {
    const char *folder;
    char draft[PATH_MAX + sizeof DRAFT_ENDING];
    DIR *files; /* the draft */
    recurd_backup_report report;
};

static recurd_status fail(const struct copy *copy)
{
    struct error error;
    error_set(&error, errno == ENOSPC || errno == EDQUOT ? RECURD_FULL : RECURD_STORAGE,
              "cannot write a backup to %.300s: %s", copy->folder, strerror(errno));
    return client_fail(&error);
}

/* The destination is made and removed again, which finds any that the last rename would refuse. */
static recurd_status begin(struct copy *copy, char destination[PATH_MAX])
{
    if ((mkdir(copy->folder, 0700) != 0 && errno != EEXIST) ||
        !realpath(copy->folder, destination) || rmdir(destination) != 0)
        return fail(copy);
    snprintf(copy->draft, sizeof copy->draft, "%s" DRAFT_ENDING, destination);
    copy->files = mkdtemp(copy->draft) ? opendir(copy->draft) : NULL;
    return copy->files ? RECURD_OK : fail(copy);
}

static recurd_status write_piece(struct copy *copy, const struct backup_reply *piece)
{
    errno = EINVAL;
    const int file = strchr(piece->file, '/') ? -1
                                              : openat(dirfd(copy->files), piece->file,
                                                       O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    ssize_t written = file < 0 ? -1 : 0;
    for (size_t done = 0; written >= 0 && done < piece->data.length; done += (size_t)written)
        written = pwrite(file, (const char *)piece->data.data + done, piece->data.length - done,
                         piece->offset + (off_t)done);
    copy->report.files += piece->offset == 0;
    copy->report.bytes += (int64_t)piece->data.length;
    return (file >= 0 && close(file) != 0) || written < 0 ? fail(copy) : RECURD_OK;
}

static recurd_status receive(recurd_client *client, struct copy *copy)
{
    struct backup_request request = {0};
    struct reply reply;
    recurd_status status = RECURD_OK;
    bool more = true;
    while (more && !status && !(status = client_run(client, COMMAND_BACKUP, &request, &reply))) {
        const struct backup_reply *piece = reply.body;
        request.backup = piece->backup;
        more = piece->file != NULL;
        status = more ? write_piece(copy, piece) : RECURD_OK;
        reply_free(reply);
    }
    return status;
}

static void discard(const struct copy *copy)
{
    rewinddir(copy->files);
    for (const struct dirent *entry; (entry = readdir(copy->files));)
        unlinkat(dirfd(copy->files), entry->d_name, 0);
    rmdir(copy->draft);
}

recurd_status recurd_backup(recurd_client *client, const char *folder, recurd_backup_report *report)
{
    struct error error;
    struct copy copy = {folder};
    char destination[PATH_MAX];
    if (!client || !folder)
        return client_refuse_null();
    if (report &&
        sized_write(report, &copy.report, sizeof copy.report, "recurd_backup_report", &error))
        return client_fail(&error);
    recurd_status status = begin(&copy, destination);
    if (!copy.files)
        return status;
    status = receive(client, &copy);
    if (!status && (syncfs(dirfd(copy.files)) != 0 || rename(copy.draft, destination) != 0 ||
                    syncfs(dirfd(copy.files)) != 0))
        status = fail(&copy);
    if (status)
        discard(&copy);
    closedir(copy.files);
    return status || !report ? status
                             : sized_write(report, &copy.report, sizeof copy.report,
                                           "recurd_backup_report", &error);
}

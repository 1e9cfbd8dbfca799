#include "clients/cli/file.h"

#include "protocol/base/text_file.h"

#include <errno.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static recurd_status fail(const char *verb, const char *path, struct error *error)
{
    return error_set(error, errno == ENOMEM ? RECURD_NO_MEMORY : RECURD_INVALID,
                     "cannot %s %.300s: %s", verb, path, strerror(errno));
}

recurd_status file_read(const char *path, void **bytes, size_t *size, struct error *error)
{
    *bytes = NULL;
    *size = 0;
    FILE *stream = strcmp(path, "-") == 0 ? stdin : fopen(path, "rbe");
    if (!stream)
        return fail("read", path, error);
    char *read = NULL;
    const recurd_status status = text_file_read_bytes(stream, SIZE_MAX, &read, size, error);
    *bytes = read;
    if (stream != stdin)
        fclose(stream);
    return status ? error_wrap(error, "cannot read %.300s", path) : RECURD_OK;
}

static bool same_file(const struct stat *a, const struct stat *b)
{
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino && !S_ISCHR(a->st_mode);
}

recurd_status file_check_distinct(const char *input, const char *output, struct error *error)
{
    struct stat target;
    struct stat other;
    const bool exists = stat(output, &target) == 0;
    if (exists && stat(input, &other) == 0 && same_file(&target, &other))
        return error_set(error, RECURD_INVALID, "%.300s is the input too: write to another file",
                         output);
    if (strcmp(output, "-") == 0 ||
        (exists && fstat(STDOUT_FILENO, &other) == 0 && same_file(&target, &other)))
        return error_set(error, RECURD_INVALID,
                         "standard output carries the summary: write to a file or a named pipe");
    return RECURD_OK;
}

static mode_t default_mode(void)
{
    const mode_t mask = umask(0);
    umask(mask);
    return 0666 & ~mask;
}

/* Leaves the stream NULL, and errno set, on failure. */
static void open_temporary(struct file_draft *draft, mode_t mode)
{
    const char *slash = strrchr(draft->path, '/');
    snprintf(draft->temporary, sizeof draft->temporary, "%.*s.recurd-XXXXXX",
             slash ? (int)(slash + 1 - draft->path) : 0, draft->path);
    const int descriptor = mkstemp(draft->temporary);
    if (descriptor < 0) {
        draft->temporary[0] = '\0';
        return;
    }
    fchmod(descriptor, mode); /* some file systems have no modes */
    draft->stream = fdopen(descriptor, "wb");
    if (!draft->stream)
        close(descriptor);
}

recurd_status file_begin(const char *path, struct file_draft *draft, struct error *error)
{
    *draft = (struct file_draft){0};
    struct stat status;
    const bool exists = stat(path, &status) == 0;
    if (exists ? access(path, W_OK) != 0 : errno != ENOENT)
        return fail("write", path, error);
    /* A symbolic link stays, and its target is replaced. */
    if (!exists || !realpath(path, draft->path))
        snprintf(draft->path, sizeof draft->path, "%s", path);
    if (exists && !S_ISREG(status.st_mode))
        draft->stream = fopen(path, "wbe");
    else
        open_temporary(draft, exists ? status.st_mode & 0777 : default_mode());
    return draft->stream ? RECURD_OK : fail("write", path, error);
}

recurd_status file_commit(struct file_draft *draft, struct error *error)
{
    if (ferror(draft->stream) || fflush(draft->stream) != 0)
        return fail("write", draft->path, error);
    if (draft->temporary[0] &&
        (fsync(fileno(draft->stream)) != 0 || rename(draft->temporary, draft->path) != 0))
        return fail("write", draft->path, error);
    draft->temporary[0] = '\0';
    file_discard(draft);
    return RECURD_OK;
}

void file_discard(struct file_draft *draft)
{
    if (draft->stream)
        fclose(draft->stream);
    if (draft->temporary[0])
        unlink(draft->temporary);
    *draft = (struct file_draft){0};
}

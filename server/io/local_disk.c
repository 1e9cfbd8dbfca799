#include "server/io/local_disk.h"

#include "protocol/base/size.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#define LOCK_NAME "lock"
#define UNKNOWN_FREE_BYTES ((size_t)1 << 40) /* assumed where the file system gives no size */

enum {
    LARGE_BYTES = 512 << 10,
    STAT_BLOCK_BYTES = 512,
    RESERVED_DESCRIPTORS = 32
};

/* Moves the soft limit on descriptors to the hard one, less `reserve`. */
static void limit_descriptors(rlim_t reserve)
{
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) == 0 && files.rlim_max > 4 * reserve) {
        files.rlim_cur = files.rlim_max - reserve;
        setrlimit(RLIMIT_NOFILE, &files);
    }
}

void local_disk_release_descriptors(void)
{
    limit_descriptors(0);
}

/* Callers can take every descriptor below the soft limit, but only files open those above it. */
static int open_in(const struct local_disk *dir, const char *name, int flags)
{
    int file = openat(dir->folder, name, flags | O_CLOEXEC, 0600);
    if (file >= 0 || errno != EMFILE)
        return file;
    limit_descriptors(0);
    file = openat(dir->folder, name, flags | O_CLOEXEC, 0600);
    const int failure = errno;
    limit_descriptors(RESERVED_DESCRIPTORS);
    errno = failure;
    return file;
}

static int failure_of(long result)
{
    return result < 0 ? errno : 0;
}

/* Each folder that is made is synced into its parent, or a power cut could take every save. */
static int open_making(char *path, int *folder)
{
    char *rest = NULL;
    *folder = open(path[0] == '/' ? "/" : ".", O_PATH | O_DIRECTORY | O_CLOEXEC);
    int failure = failure_of(*folder);
    for (const char *name = strtok_r(path, "/", &rest); name && !failure;
         name = strtok_r(NULL, "/", &rest)) {
        const int parent = *folder;
        const int refusal = failure_of(mkdirat(parent, name, 0700));
        const int readable = refusal ? -1 : openat(parent, ".", O_RDONLY | O_CLOEXEC);
        if (readable >= 0) {
            fsync(readable);
            close(readable);
        }
        *folder = openat(parent, name, O_PATH | O_DIRECTORY | O_CLOEXEC);
        failure = failure_of(*folder);
        failure = failure == ENOENT && refusal != EEXIST ? refusal : failure;
        close(parent);
    }
    return failure;
}

recurd_status local_disk_open(struct local_disk *dir, const char *path, struct error *error)
{
    *dir = (struct local_disk){.path = path, .opened = true, .folder = -1, .lock = -1};
    for (size_t i = 0; i <= IO_READERS; i++)
        dir->files[i].dir = dir;
    signal(SIGXFSZ, SIG_IGN); /* a limit on files' sizes is a full disk, and no reason to die */
    limit_descriptors(RESERVED_DESCRIPTORS);
    char *copy = strdup(path);
    int place = -1;
    int failure = copy ? open_making(copy, &place) : ENOMEM;
    free(copy);
    if (!failure) {
        failure = failure_of(dir->folder = openat(place, ".", O_RDONLY | O_CLOEXEC));
        close(place);
    }
    if (!failure)
        failure = failure_of(
            dir->lock = openat(dir->folder, LOCK_NAME, O_RDWR | O_CREAT | O_CLOEXEC, 0600));
    if (!failure)
        failure = failure_of(flock(dir->lock, LOCK_EX | LOCK_NB));
    if (failure == EWOULDBLOCK)
        return error_set(error, RECURD_CONFLICT,
                         "%s is in use by another daemon; stop that, or give another folder", path);
    if (!failure)
        failure = reclaimer_start(&dir->reclaimer);
    if (failure)
        return error_set(error, RECURD_STORAGE, "cannot use %s: %s", path, strerror(failure));
    return RECURD_OK;
}

void local_disk_close(struct local_disk *dir)
{
    reclaimer_stop(&dir->reclaimer);
    lookahead_await(&dir->lookahead);
    for (size_t i = 0; i <= IO_READERS; i++)
        disk_queue_close(&dir->files[i].queue);
    if (dir->opened && dir->lock >= 0)
        close(dir->lock);
    if (dir->opened && dir->folder >= 0)
        close(dir->folder);
    dir->opened = false;
}

size_t local_disk_free_bytes(const struct local_disk *dir)
{
    struct statvfs system;
    if (fstatvfs(dir->folder, &system) != 0 || system.f_blocks == 0)
        return UNKNOWN_FREE_BYTES;
    return (size_t)system.f_bavail * system.f_frsize;
}

static int close_file(void *context)
{
    struct local_file *file = context;
    const int failure = failure_of(close(file->descriptor));
    if (file->is_read)
        reclaimer_note_reading(&file->dir->reclaimer, false);
    file->direct = file->is_read = false;
    return failure;
}

/* Not every file system can go past the page cache, and it is no failure if this one cannot. */
static void go_direct(struct local_file *file)
{
    if (!file->direct)
        fcntl(file->descriptor, F_SETFL, O_DIRECT);
    file->direct = true;
}

static int open_file(void *context, const char *name, size_t *bytes)
{
    struct local_file *file = context;
    struct stat status;
    file->descriptor = open_in(file->dir, name, O_RDONLY);
    if (file->descriptor < 0)
        return errno;
    const int failure = failure_of(fstat(file->descriptor, &status));
    if (failure) {
        close_file(file);
        return failure;
    }
    *bytes = (size_t)status.st_size;
    file->is_read = true;
    reclaimer_note_reading(&file->dir->reclaimer, true);
    return 0;
}

/* With its room taken first, a file lies in one piece, and a full disk shows before any copy. */
static int create_file(void *context, const char *name, size_t bytes)
{
    struct local_file *file = context;
    reclaimer_drain(&file->dir->reclaimer);
    file->descriptor = open_in(file->dir, name, O_WRONLY | O_CREAT | O_TRUNC);
    if (file->descriptor < 0 || bytes < LARGE_BYTES)
        return failure_of(file->descriptor);
    const int failure = failure_of(fallocate(file->descriptor, 0, 0, (off_t)bytes));
    if (failure == ENOSPC || failure == EDQUOT || failure == EFBIG) {
        close_file(file);
        return failure;
    }
    go_direct(file);
    return 0;
}

static int start(struct local_file *file, bool writes, void *buffer, size_t bytes, size_t offset)
{
    const size_t aligned =
        writes ? bytes - bytes % IO_ALIGNMENT : size_round_up(bytes, IO_ALIGNMENT);
    file->request = (struct disk_request){file->descriptor, writes, buffer, aligned, offset};
    file->started = true;
    file->bytes = bytes;
    file->in_background = bytes >= LARGE_BYTES && disk_queue_start(&file->queue, &file->request);
    return 0;
}

static int start_read(void *context, void *buffer, size_t bytes, size_t offset)
{
    if (bytes >= LARGE_BYTES)
        go_direct(context);
    return start(context, false, buffer, bytes, offset);
}

static int start_write(void *context, const void *buffer, size_t bytes, size_t offset)
{
    return start(context, true, (void *)buffer, bytes, offset);
}

/* A part of the request. Returns how many bytes have moved, or minus an errno value. */
static ssize_t move_now(const struct disk_request *request, size_t from, size_t to)
{
    char *buffer = (char *)request->buffer + from;
    const off_t offset = (off_t)(request->offset + from);
    const ssize_t moved = request->writes ? pwrite(request->file, buffer, to - from, offset)
                                          : pread(request->file, buffer, to - from, offset);
    return moved < 0 ? -errno : moved;
}

/* What is left, such as a tail that is not aligned, goes through the page cache. */
static int finish(void *context)
{
    struct local_file *file = context;
    if (!file->started)
        return 0;
    file->started = false;
    ssize_t moved = file->in_background ? disk_queue_await(&file->queue)
                                        : move_now(&file->request, 0, file->request.bytes);
    if (moved < 0 && moved != -EINVAL && moved != -EINTR)
        return (int)-moved;
    size_t done = moved < 0 ? 0 : (size_t)moved;
    if (done < file->bytes)
        fcntl(file->descriptor, F_SETFL, 0);
    while (done < file->bytes) {
        moved = move_now(&file->request, done, file->bytes);
        if (moved == 0 || (moved < 0 && moved != -EINTR))
            return moved < 0 ? (int)-moved : EIO;
        done += moved < 0 ? 0 : (size_t)moved;
    }
    return 0;
}

static int sync_file(void *context)
{
    return failure_of(fsync(((struct local_file *)context)->descriptor));
}

static int rename_file(void *context, const char *from, const char *to)
{
    const struct local_disk *dir = context;
    return failure_of(renameat(dir->folder, from, dir->folder, to));
}

/* A large file's blocks go with its last descriptor. */
static int remove_file(void *context, const char *name)
{
    struct local_disk *dir = context;
    struct stat status;
    if (fstatat(dir->folder, name, &status, 0) != 0 || status.st_size < LARGE_BYTES)
        return failure_of(unlinkat(dir->folder, name, 0));
    const int file = openat(dir->folder, name, O_RDONLY | O_CLOEXEC);
    const int failure = failure_of(unlinkat(dir->folder, name, 0));
    if (file >= 0)
        reclaimer_take(&dir->reclaimer, file, (size_t)status.st_blocks * STAT_BLOCK_BYTES);
    return failure;
}

/* What is saved in a directory that has been moved or replaced would not be found at a restart. */
static int sync_folder(void *context)
{
    const struct local_disk *dir = context;
    struct stat named;
    struct stat opened;
    if (fsync(dir->folder) != 0 || stat(dir->path, &named) != 0 || fstat(dir->folder, &opened) != 0)
        return errno;
    return named.st_dev == opened.st_dev && named.st_ino == opened.st_ino ? 0 : ENOENT;
}

/* The reclaimer frees what it holds before any file is created, so that counts as free. */
static size_t free_bytes(void *context)
{
    struct local_disk *dir = context;
    const size_t held_bytes = reclaimer_held_bytes(&dir->reclaimer);
    return held_bytes + local_disk_free_bytes(dir);
}

static int open_handle(void *context, const char *name, bool creates, int *file)
{
    *file = open_in(context, name, creates ? O_WRONLY | O_CREAT | O_TRUNC : O_RDONLY);
    return failure_of(*file);
}

static void close_handle(void *context, int file)
{
    (void)context;
    close(file);
}

static int list(void *context, io_visit_fn *visit, void *argument)
{
    const int folder = openat(((struct local_disk *)context)->folder, ".", O_RDONLY | O_CLOEXEC);
    DIR *stream = folder < 0 ? NULL : fdopendir(folder);
    int failure = stream ? 0 : errno;
    for (bool more = stream != NULL; more && !failure;) {
        errno = 0;
        const struct dirent *entry = readdir(stream);
        more = entry != NULL;
        failure = entry ? visit(argument, entry->d_name) : errno;
    }
    if (stream)
        closedir(stream);
    else if (folder >= 0)
        close(folder);
    return failure;
}

static void expect(void *context, const struct io_names *files)
{
    struct local_disk *dir = context;
    lookahead_start(&dir->lookahead, dir->folder, files);
}

void local_disk_serve(struct cache_io *io)
{
    io->open = open_file;
    io->create = create_file;
    io->start_read = start_read;
    io->start_write = start_write;
    io->finish = finish;
    io->sync = sync_file;
    io->close = close_file;
    io->rename = rename_file;
    io->remove = remove_file;
    io->sync_folder = sync_folder;
    io->list = list;
    io->free_bytes = free_bytes;
    io->open_handle = open_handle;
    io->close_handle = close_handle;
    io->expect = expect;
    for (size_t i = 0; i < IO_READERS; i++)
        io->readers[i] = &((struct local_disk *)io->context)->files[1 + i];
}

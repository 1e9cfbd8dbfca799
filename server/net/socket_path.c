#include "server/net/socket_path.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    LOCK_ATTEMPTS = 8
};

static recurd_status make_folders(const struct address *address, mode_t mode, struct error *error)
{
    char folder[ADDRESS_BYTES];
    address_folder(address, folder);
    const size_t length = strlen(folder);
    for (size_t end = 1; end <= length; end++) {
        const char kept = folder[end];
        if (kept != '/' && kept != '\0')
            continue;
        folder[end] = '\0';
        /* chmod(), unlike mkdir(), is not subject to the umask. */
        if (access(folder, F_OK) != 0 && (mkdir(folder, 0700) != 0 || chmod(folder, mode) != 0) &&
            errno != EEXIST)
            return error_set(error, RECURD_UNAVAILABLE, "cannot create the folder %s: %s", folder,
                             strerror(errno));
        folder[end] = kept;
    }
    return address_check_private(address, error);
}

/* A daemon that stops removes its lock file, so the file that got locked may no longer be there. */
static bool is_still_linked(const struct socket_path *claim)
{
    struct stat locked;
    struct stat linked;
    return fstat(claim->lock_fd, &locked) == 0 && lstat(claim->lock_path, &linked) == 0 &&
           locked.st_dev == linked.st_dev && locked.st_ino == linked.st_ino;
}

static recurd_status lock(struct socket_path *claim, struct error *error)
{
    for (int attempt = 0; attempt < LOCK_ATTEMPTS; attempt++) {
        claim->lock_fd = open(claim->lock_path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
        if (claim->lock_fd < 0)
            return error_set(error, RECURD_UNAVAILABLE, "cannot create %s: %s", claim->lock_path,
                             strerror(errno));
        const int failure = flock(claim->lock_fd, LOCK_EX | LOCK_NB) == 0 ? 0 : errno;
        claim->held = !failure && is_still_linked(claim);
        if (claim->held)
            return RECURD_OK;
        close(claim->lock_fd);
        if (failure == EWOULDBLOCK)
            break;
        if (failure)
            return error_set(error, RECURD_UNAVAILABLE, "cannot lock %s: %s", claim->lock_path,
                             strerror(failure));
    }
    return error_set(error, RECURD_CONFLICT,
                     "another recurd is listening there; stop it, or give another --listen");
}

recurd_status socket_path_claim(struct socket_path *claim, const struct address *address,
                                mode_t mode, struct error *error)
{
    *claim = (struct socket_path){0};
    const char *path = address_path(address);
    if (!path)
        return RECURD_OK;

    struct stat status;
    if (lstat(path, &status) == 0 && !S_ISSOCK(status.st_mode))
        return error_set(error, RECURD_CONFLICT,
                         "something that is not a socket is there; move it, or give another "
                         "--listen");
    snprintf(claim->lock_path, sizeof claim->lock_path, "%s.lock", path);
    return make_folders(address, mode & S_IWOTH ? 0711 : 0700, error) ? error->status
                                                                      : lock(claim, error);
}

void socket_path_release(struct socket_path *claim)
{
    if (!claim->held)
        return;
    /* The daemon's lock file is empty. A file with contents was there before, and stays. */
    struct stat status;
    if (fstat(claim->lock_fd, &status) == 0 && status.st_size == 0)
        unlink(claim->lock_path);
    close(claim->lock_fd);
    claim->held = false;
}

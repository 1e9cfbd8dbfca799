#include "server/io/lookahead.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    END_BYTES = 16 << 10 /* holds the header of some 50 layers, or 4,096 token ids */
};

/* A file that fails here fails for its reader too, who reports it. */
static void *fetch_ends(void *argument)
{
    const struct lookahead *lookahead = argument;
    for (size_t i = 0; i < lookahead->files.count; i++) {
        const int file =
            openat(lookahead->folder, lookahead->files.names[i], O_RDONLY | O_NONBLOCK | O_CLOEXEC);
        struct stat status;
        if (file < 0)
            continue;
        posix_fadvise(file, 0, END_BYTES, POSIX_FADV_WILLNEED);
        if (fstat(file, &status) == 0 && status.st_size > END_BYTES)
            posix_fadvise(file, status.st_size - END_BYTES, END_BYTES, POSIX_FADV_WILLNEED);
        close(file);
    }
    return NULL;
}

void lookahead_start(struct lookahead *lookahead, int folder, const struct io_names *files)
{
    lookahead_await(lookahead);
    lookahead->folder = folder;
    lookahead->files = *files;
    lookahead->running = pthread_create(&lookahead->thread, NULL, fetch_ends, lookahead) == 0;
}

void lookahead_await(struct lookahead *lookahead)
{
    if (lookahead->running)
        pthread_join(lookahead->thread, NULL);
    lookahead->running = false;
}

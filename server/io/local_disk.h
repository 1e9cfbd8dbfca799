/*
 * The real disk behind cache/io.h. Large reads and writes bypass the page cache, which would only
 * copy them once more, and go on in the background while their caller checksums. Each call
 * fails with the system's errno value. A few descriptors are kept back for these files alone.
 */
#ifndef SERVER_IO_LOCAL_DISK_H
#define SERVER_IO_LOCAL_DISK_H

#include "cache/io.h"
#include "server/io/disk_queue.h"
#include "server/io/lookahead.h"
#include "server/io/reclaimer.h"

#include <stdbool.h>

/* The one file that a thread has open. */
struct local_file {
    struct local_disk *dir;
    int descriptor;
    bool is_read;
    bool direct;  /* the file has been asked to bypass the page cache */
    bool started; /* a read or a write has been started, and not finished */
    bool in_background;
    size_t bytes; /* to move; the request may ask for more or fewer, to be aligned */
    struct disk_request request;
    struct disk_queue queue;
};

struct local_disk {
    struct local_file files[1 + IO_READERS]; /* the disk's thread's comes first, as the context */
    const char *path;                        /* the caller's, which must last */
    bool opened;
    int folder; /* this and the next are descriptors */
    int lock;

    struct reclaimer reclaimer;
    struct lookahead lookahead;
};

/* Creates the folder if need be, and locks it. It must be closed even if this fails. */
recurd_status local_disk_open(struct local_disk *dir, const char *path, struct error *error);
void local_disk_close(struct local_disk *dir);

size_t local_disk_free_bytes(const struct local_disk *dir);

/* Lets the whole process have the reserve. A stop needs it for its connections to the store. */
void local_disk_release_descriptors(void);

/* Fills in the disk's functions. The table's context must point to a local_disk already. */
void local_disk_serve(struct cache_io *io);

#endif

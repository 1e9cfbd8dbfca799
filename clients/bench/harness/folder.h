/* A temporary folder, for sockets or for a daemon's state. It holds only plain files. */
#ifndef CLIENTS_BENCH_HARNESS_FOLDER_H
#define CLIENTS_BENCH_HARNESS_FOLDER_H

#include "protocol/base/error.h"

#include <limits.h>

/* The parent for sockets. TMPDIR may be too long for a socket's address. */
#define FOLDER_FOR_SOCKETS "/tmp"

struct folder {
    char path[PATH_MAX]; /* empty while there is none; the other calls then do nothing */
};

recurd_status folder_create(struct folder *folder, const char *parent, struct error *error);
void folder_remove(struct folder *folder);

/* Has the system forget the cached pages of every file in the folder. */
void folder_drop_pages(const struct folder *folder);

#endif

/* A private folder for one run's sockets. It is not under TMPDIR, which may be too long for them.
 */
#ifndef CLIENTS_BENCH_HARNESS_SOCKET_FOLDER_H
#define CLIENTS_BENCH_HARNESS_SOCKET_FOLDER_H

#include "protocol/base/error.h"

struct socket_folder {
    char path[32]; /* empty while there is none */
};

recurd_status socket_folder_create(struct socket_folder *folder, struct error *error);

/* Removes the folder, if there is one, and the files in it. */
void socket_folder_remove(struct socket_folder *folder);

#endif

/* A daemon for one run, on a socket in a folder of its own. It ends when this process does. */
#ifndef CLIENTS_BENCH_PATHS_OWN_DAEMON_H
#define CLIENTS_BENCH_PATHS_OWN_DAEMON_H

#include "clients/bench/socket_folder.h"
#include "protocol/error.h"

#include <sys/types.h>

struct own_daemon {
    pid_t pid;
    struct socket_folder folder;
    char url[64];
};

/* Forks, and so must come before any thread. `daemon` starts as zero; stop it after a failure too.
 */
recurd_status own_daemon_start(struct own_daemon *daemon, const char *device, struct error *error);
void own_daemon_stop(struct own_daemon *daemon);

#endif

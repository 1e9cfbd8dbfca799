/* A daemon for one run, on a socket in a folder of its own. It ends when this process does. */
#ifndef CLIENTS_BENCH_HARNESS_OWN_DAEMON_H
#define CLIENTS_BENCH_HARNESS_OWN_DAEMON_H

#include "clients/bench/harness/socket_folder.h"
#include "protocol/base/error.h"

#include <sys/types.h>

struct own_daemon {
    pid_t pid;
    struct socket_folder folder;
    char url[64];
};

/*
 * `options` is NULL, or further ones up to a NULL. The calling thread must outlive the daemon.
 * `daemon` starts as zero; stop it after a failure too.
 */
recurd_status own_daemon_start(struct own_daemon *daemon, const char *device,
                               const char *const *options, struct error *error);

/* Has it stop cleanly, and waits for that. It may then be started again. */
recurd_status own_daemon_finish(struct own_daemon *daemon, struct error *error);

/* Kills it. */
void own_daemon_stop(struct own_daemon *daemon);

#endif

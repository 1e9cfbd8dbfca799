/*
 * The daemon as a process: starting one for a benchmark's own use, and watching what one consumes.
 *
 * A daemon that is started here listens in a private folder, and dies with the thread that started
 * it. Starting fails if recurd cannot be run or exits; it has then given its cause on stderr.
 */
#ifndef CLIENTS_BENCH_HARNESS_DAEMON_PROCESS_H
#define CLIENTS_BENCH_HARNESS_DAEMON_PROCESS_H

#include "clients/bench/harness/folder.h"

#include <stdint.h>
#include <sys/types.h>

struct daemon_process {
    pid_t pid;
    struct folder folder;
    char url[64];
};

/* `flags` end with NULL. `daemon` starts as all zero, and needs killing after a failure too. */
recurd_status daemon_process_start(struct daemon_process *daemon, const char *const *flags,
                                   struct error *error);

/* Waits for a clean stop. The daemon may then be started again. */
recurd_status daemon_process_stop(struct daemon_process *daemon, struct error *error);

/* Ends the daemon at once, even if its GPU hangs. */
void daemon_process_kill(struct daemon_process *daemon);

/* The process behind an address; 0 unless that is ipc://, and in this PID namespace. */
pid_t daemon_process_find(const char *url);

/* Each is 0 if the system does not say. */
int64_t daemon_process_resident_bytes(pid_t pid);
int64_t daemon_process_descriptors(pid_t pid);

#endif

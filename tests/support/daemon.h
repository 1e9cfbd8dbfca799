/* A private daemon for a test, on the device that RECURD_TEST_DEVICE names. */
#ifndef TESTS_SUPPORT_DAEMON_H
#define TESTS_SUPPORT_DAEMON_H

#include "tests/support/process.h"

struct daemon {
    const char *program; /* NULL for recurd */
    struct process process;
    char folder[64]; /* temporary; a test removes what it puts there */
    char url[320];
};

/*
 * Returns once it listens, on a socket in its own folder and with 256 MiB of device memory.
 * `options` is NULL, or ends with NULL, and may override both.
 */
void daemon_start(struct daemon *daemon, const char *const *options);

/* Sends SIGTERM, and fails the test unless the daemon exits cleanly. */
void daemon_stop(struct daemon *daemon);

/* Sends SIGKILL. daemon_restart() may follow, or daemon_stop() to clean up. */
void daemon_kill(struct daemon *daemon);
void daemon_restart(struct daemon *daemon, const char *const *options);

/* Stops the process where it is, and lets it go on. */
void daemon_freeze(struct daemon *daemon);
void daemon_thaw(struct daemon *daemon);

#endif

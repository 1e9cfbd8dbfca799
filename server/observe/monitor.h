/*
 * /metrics, /healthz and /readyz, served by libevent on a thread of its own. So the probes are
 * answered while the daemon starts and stops, and can tell when its loop hangs. /readyz also
 * fails while saves cannot work, because the state directory is gone or cannot be written.
 */
#ifndef SERVER_OBSERVE_MONITOR_H
#define SERVER_OBSERVE_MONITOR_H

#include "server/observe/metrics.h"

struct monitor;

enum monitor_phase {
    MONITOR_STARTING,
    MONITOR_SERVING,
    MONITOR_DRAINING, /* the loop still runs */
    MONITOR_CLOSING,
    MONITOR_FAILED
};

/*
 * `address` is HOST:PORT, ":PORT" for every interface, or PORT for loopback. The loop must
 * exist, but the other services are read only from MONITOR_SERVING on. The monitor must be closed
 * even if this fails.
 */
recurd_status monitor_open(const struct services *services, const char *address,
                           struct monitor **monitor, struct error *error);

/* Resolves such an address, without listening on it. */
recurd_status monitor_check_address(const char *address, struct error *error);

/* Both take NULL. Close it after the loop has closed its handles. */
void monitor_enter(struct monitor *monitor, enum monitor_phase phase);
void monitor_close(struct monitor *monitor);

#endif

/*
 * The daemon: it opens its parts, wires them together, and drives them from one loop. On a signal
 * it refuses new requests, finishes the others, saves, and lets the replies leave. Only main.c
 * includes this; every other module is given the parts that it uses.
 */
#ifndef SERVER_SERVER_H
#define SERVER_SERVER_H

#include "server/io/backup.h"
#include "server/io/tiers.h"
#include "server/net/socket_path.h"
#include "server/observe/health.h"
#include "server/observe/monitor.h"
#include "server/observe/request_stats.h"
#include "server/request/holds.h"
#include "server/request/parcels.h"
#include "server/request/pipeline.h"
#include "server/request/temporaries.h"

#include <uv.h>

struct server {
    struct options options;
    struct address address;
    struct socket_path socket_path;
    struct services services;

    uv_loop_t loop;
    bool has_loop;
    uv_prepare_t before_sleep;
    uv_signal_t signals[3];
    uv_timer_t stop_deadline;
    uv_timer_t linger;
    uint64_t linger_until_ms;
    bool saved; /* the cache has stopped */
    int64_t writes_at_deadline;
    struct error stop_error;

    struct health health;
    struct heap heap;
    struct access_policy access;
    struct pipeline pipeline;
    struct tethers tethers;
    struct tiers tiers;
    struct cache cache;
    struct buffers buffers;
    struct parcels parcels;
    struct backup backup;
    struct temporaries temporaries;
    struct holds holds;
    struct scheduler scheduler;

    struct monitor *monitor; /* NULL without --metrics */
    struct request_stats request_stats;
};

/* Opens the device and starts to listen. The server must be closed even if this fails. */
recurd_status server_open(struct server *server, const struct options *options,
                          struct error *error);

/*
 * Serves until SIGTERM or SIGINT, and then finishes what was accepted and saves. If that fails,
 * because it took too long or a second signal came, or if the device is lost, work may still be
 * running and the server must not be closed.
 */
recurd_status server_run(struct server *server, struct error *error);

void server_close(struct server *server);

#endif

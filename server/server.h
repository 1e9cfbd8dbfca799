/* The daemon: one loop that owns all bookkeeping, and the parts that it drives. */
#ifndef SERVER_SERVER_H
#define SERVER_SERVER_H

#include "cache/cache.h"
#include "server/commands/layer_op.h"
#include "server/config/options.h"
#include "server/io/tiers.h"
#include "server/net/access.h"
#include "server/net/socket_path.h"
#include "server/net/tethers.h"
#include "server/net/transport.h"
#include "server/observe/health.h"
#include "server/observe/monitor.h"
#include "server/observe/request_stats.h"
#include "server/request/admission.h"
#include "server/request/heap.h"
#include "server/request/input_fence.h"
#include "server/request/intake.h"
#include "server/request/parcels.h"
#include "server/sched/scheduler.h"
#include "server/store/tier.h"

#include <uv.h>

struct server {
    struct options options;
    struct address address;
    struct socket_path socket_path;
    struct device *device;
    size_t budget_bytes;

    uv_loop_t loop;
    bool has_loop;
    uv_prepare_t before_sleep;
    uv_signal_t signals[3];
    uv_timer_t stop_deadline;
    uv_timer_t linger;
    uint64_t linger_until_ms;
    bool stopping; /* new requests are refused */
    bool saved;    /* the cache has stopped too */
    int64_t writes_at_deadline;
    struct error stop_error;

    struct health health;
    struct heap heap;
    struct access access;
    struct transport *transport;
    struct intake intake;
    struct admission admission;
    struct tethers tethers;
    struct input_fence input_fence;
    struct tiers tiers;
    struct cache cache;
    struct store_tier store;
    struct buffers buffers;
    struct parcels parcels;
    struct layer_ops layer_ops;
    struct scheduler scheduler;

    struct monitor *monitor; /* NULL without --metrics */
    struct request_stats request_stats;
    uint64_t started_at_ms;
    int64_t open_requests;
    int64_t requests;
    int64_t failures;
    uint64_t advances_checked;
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

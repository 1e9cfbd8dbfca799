/*
 * Gives the cache its real threads, streams, clocks, disk and store, and sets it up from the
 * options. Opening fails, naming the option, if a tier cannot be had or the state directory cannot
 * be read.
 */
#ifndef SERVER_IO_TIERS_H
#define SERVER_IO_TIERS_H

#include "cache/cache.h"
#include "server/config/options.h"
#include "server/io/local_disk.h"
#include "server/sched/worker.h"

struct tiers {
    struct local_disk dir; /* first, since the table has one context for both */
    struct device *device;
    struct worker workers[IO_WORKERS];
    struct transfer transfers[IO_WORKERS]; /* no stream where the worker needs none */
    struct store_io store;
    uv_timer_t ticker;

    struct transfer ahead; /* the loop queues its copies, and the memory thread awaits them */
    bool copying_ahead;
    bool may_spin; /* set before the tiers are opened, if the loop has a core to spare */
    uv_idle_t spinner;
};

/*
 * Makes the cache, with `pool_bytes` on the device, and recovers what the state directory holds.
 * Even if this fails, the tiers must be closed, and then the cache destroyed.
 */
recurd_status tiers_open(struct tiers *tiers, uv_loop_t *loop, struct device *device,
                         const struct options *options, size_t pool_bytes, struct cache *cache,
                         struct error *error);

/* Cancels what the store is doing, and runs the loop until the cache is idle. */
void tiers_settle(struct tiers *tiers, uv_loop_t *loop, struct cache *cache);

/* The cache must be idle, or the tiers all zero. Their handles are closed with the loop. */
void tiers_close(struct tiers *tiers);

#endif

/*
 * The parts of the daemon that requests and metrics work on. Each lives as long as the daemon, and
 * is for the loop's thread only. A file includes the headers of the parts that it uses.
 */
#ifndef SERVER_REQUEST_SERVICES_H
#define SERVER_REQUEST_SERVICES_H

#include "server/config/options.h"

#include <uv.h>

struct services {
    const struct options *options;
    uv_loop_t *loop;
    struct device *device;
    struct cache *cache;
    struct tiers *tiers;
    struct scheduler *scheduler;
    struct buffers *buffers;
    struct tethers *tethers;
    struct parcels *parcels;
    struct backup *backup;
    struct holds *holds;
    struct transport *transport;
    struct intake *intake;
    struct admission *admission;
    struct request_stats *request_stats;
    struct health *health;

    uint64_t started_at_ms; /* by the loop's clock */
    size_t budget_bytes;    /* of the device */
    bool stopping;          /* new requests are refused */
};

#endif

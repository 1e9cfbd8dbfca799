/*
 * Everything that the daemon measures, read from its parts when it is asked for.
 * docs/guides/monitoring.md lists it. Loop thread only.
 */
#ifndef SERVER_OBSERVE_METRICS_H
#define SERVER_OBSERVE_METRICS_H

#include "server/observe/request_stats.h"
#include "server/request/intake.h"
#include "server/request/services.h"

struct metrics {
    const struct services *services;
    const struct transport *transport;
    const struct intake *intake;
    const struct admission *admission;
    const struct request_stats *requests;
    uint64_t started_at_ms;
    size_t budget_bytes;
};

/* The page in Prometheus's text format, for the caller to free(); NULL if there is no memory. */
char *metrics_render(const struct metrics *metrics);

#endif

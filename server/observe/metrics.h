/*
 * Everything that the daemon measures, read from its parts when it is asked for.
 * docs/guides/monitoring.md lists it. Loop thread only.
 */
#ifndef SERVER_OBSERVE_METRICS_H
#define SERVER_OBSERVE_METRICS_H

#include "server/request/services.h"

/* The page in Prometheus's text format, for the caller to free(); NULL if there is no memory. */
char *metrics_render(const struct services *services);

#endif

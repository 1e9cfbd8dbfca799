/* Everything that the daemon measures. docs/guides/monitoring.md lists it. */
#ifndef SERVER_OBSERVE_METRICS_H
#define SERVER_OBSERVE_METRICS_H

struct server;

/* In Prometheus's text format, for the caller to free(); NULL without memory. Loop thread only. */
char *metrics_render(const struct server *server);

#endif

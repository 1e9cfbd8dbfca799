/*
 * A bare nng round trip to another process, with the very bytes of a real request and its reply.
 *
 * To learn them, that process first relays a client's messages to the daemon. From echo_freeze() on
 * it answers whatever comes with the last reply that it relayed.
 */
#ifndef CLIENTS_BENCH_LOAD_ECHO_H
#define CLIENTS_BENCH_LOAD_ECHO_H

#include "protocol/base/error.h"

#include <stddef.h>

struct echo;

/* Forks, and so must come before any use of nng or of threads. */
recurd_status echo_start(struct echo **echo, struct error *error);
void echo_stop(struct echo *echo);

/* Listens on the daemon's kind of transport. `*url` lasts as long as the echo. */
recurd_status echo_relay(struct echo *echo, const char *daemon_url, const char **url,
                         struct error *error);

recurd_status echo_freeze(struct echo *echo, size_t *request_bytes, struct error *error);
recurd_status echo_round_trip(struct echo *echo, size_t *reply_bytes, struct error *error);

#endif

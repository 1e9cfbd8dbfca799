/*
 * A bare nng round trip to another process, with the very bytes of a real request and its reply.
 *
 * To learn them, that process first relays a client's messages to the daemon. From echo_freeze() on
 * it answers whatever comes with the last reply that it relayed. If it fails it goes silent, and
 * the call that waits for it is RECURD_UNAVAILABLE.
 */
#ifndef CLIENTS_BENCH_LOAD_ECHO_H
#define CLIENTS_BENCH_LOAD_ECHO_H

#include "clients/bench/harness/folder.h"
#include "protocol/wire/address.h"

#include <nng/nng.h>
#include <sys/types.h>

/* What the two processes tell each other over their socket pair, once each way. */
struct echo_addresses {
    char daemon[ADDRESS_BYTES];
    char echo[ADDRESS_BYTES];
};

/* It starts as all zero, and may be stopped like that. */
struct echo {
    pid_t child;
    int control;
    struct folder folder; /* for ipc only */
    struct echo_addresses addresses;
    nng_socket socket;
    nng_msg *request;   /* once frozen */
    size_t reply_bytes; /* of the last round trip */
};

/* Forks, and so must come before any use of nng or of threads. */
recurd_status echo_start(struct echo *echo, struct error *error);
void echo_stop(struct echo *echo);

/* Has the process relay from `addresses.echo`, which is on the daemon's kind of transport. */
recurd_status echo_relay(struct echo *echo, const char *daemon_url, struct error *error);

recurd_status echo_freeze(struct echo *echo, struct error *error);
recurd_status echo_round_trip(struct echo *echo, struct error *error);

#endif

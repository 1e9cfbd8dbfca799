/*
 * Request and reply over nng. Requests reach the loop in the order in which each caller sent them,
 * and any number may be open at once. Sending never waits; a caller that stops reading its replies,
 * or sends far too large a message, is disconnected. Loop thread only.
 */
#ifndef SERVER_NET_TRANSPORT_H
#define SERVER_NET_TRANSPORT_H

#include "server/net/access.h"

#include <nng/nng.h>
#include <uv.h>

struct transport;
struct exchange; /* a request's way back */

struct transport_events {
    void *context;
    /* Over a network, the user is -1. A caller that was turned away is only reported closed. */
    void (*opened)(void *context, uint32_t caller, uid_t user);
    void (*closed)(void *context, uint32_t caller);
    /* An exchange is over: its reply is on its way, or was given up. */
    void (*ended)(void *context, uint32_t caller, size_t request_bytes);

    void *receiver;
    /* The callee owns the message, and ends the exchange with transport_reply(). */
    void (*received)(void *receiver, struct exchange *exchange, uint32_t caller, nng_msg *message);
};

/*
 * Starts to listen, within the limits of the policy's options. A tcp port of 0 in `address` becomes
 * the one that was chosen. The transport must be closed and freed even if this fails.
 */
recurd_status transport_open(uv_loop_t *loop, struct address *address,
                             const struct access_policy *access,
                             const struct transport_events *events, struct transport **transport,
                             struct error *error);

/* Closes every connection. Once the loop has closed its handles, transport_free() may follow. */
void transport_close(struct transport *transport);
void transport_free(struct transport *transport);

/* Takes the reply and never waits. NULL disconnects the caller, instead of a reply. */
void transport_reply(struct transport *transport, struct exchange *exchange, nng_msg *reply);

/* Reports the exchanges whose replies had to wait, and have left since. */
void transport_collect(struct transport *transport);

int64_t transport_connections(const struct transport *transport);
int64_t transport_turned_away(const struct transport *transport);
void transport_disconnect(uint32_t caller);

/* When the request's last byte came, by clock_now_ns(). */
int64_t exchange_arrival_ns(const struct exchange *exchange);

/* How long replies may still need to get out. nng does not say when one has been written. */
uint64_t transport_linger_ms(struct transport *transport);

#endif

/* A transport's limits, and the functions by which it reports callers and their messages. */
#ifndef SERVER_NET_TRANSPORT_CONFIG_H
#define SERVER_NET_TRANSPORT_CONFIG_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

struct exchange; /* a request's way back */
struct message;

struct transport_config {
    size_t drop_above_bytes; /* a larger message costs its sender the connection */
    int64_t max_connections;
    int64_t reply_timeout_ms;
    mode_t socket_mode;

    void *context;
    /* Whether a user may connect to a Unix socket. This one alone is called off the loop. */
    bool (*admits)(void *context, uid_t user);
    /* Over a network, the user is -1. A caller that was turned away is only reported closed. */
    void (*opened)(void *context, uint32_t caller, uid_t user);
    void (*closed)(void *context, uint32_t caller);
    /* An exchange is over: its reply is on its way, or was given up. */
    void (*ended)(void *context, uint32_t caller, size_t request_bytes);

    void *receiver;
    /* The callee owns the message, and ends the exchange with transport_reply(). */
    void (*received)(void *receiver, struct exchange *exchange, uint32_t caller,
                     struct message *message);
};

#endif

/* The transport's listening end, on a Unix socket, TCP or TLS, and the connections that it takes.
 */
#ifndef SERVER_NET_LISTENER_H
#define SERVER_NET_LISTENER_H

#include "protocol/wire/address.h"
#include "server/net/transport_config.h"

#include <nng/nng.h>
#include <stdatomic.h>
#include <sys/queue.h>
#include <uv.h>

STAILQ_HEAD(listener_notes, listener_note);

struct listener {
    const struct transport_config *config;
    uv_async_t *wake_loop;
    bool knows_users;
    atomic_llong connections;
    atomic_llong turned_away;

    uv_mutex_t lock; /* guards the next two */
    struct listener_notes opened;
    struct listener_notes closed;
};

void listener_init(struct listener *listener, const struct transport_config *config,
                   uv_async_t *wake_loop);

/* Once the socket is closed. */
void listener_destroy(struct listener *listener);

/* A port of 0 in `address` becomes the one that was chosen. */
recurd_status listener_start(struct listener *listener, nng_socket socket, struct address *address,
                             struct error *error);

/* Reports the connections that have opened, and hands over those that have closed, for later. */
void listener_report_opened(struct listener *listener, struct listener_notes *closed);
void listener_report_closed(struct listener *listener, struct listener_notes *closed);

#endif

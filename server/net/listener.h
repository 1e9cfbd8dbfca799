/*
 * The transport's listening end, on a Unix socket, TCP or TLS. nng's threads admit or turn away
 * each connection, and leave the loop a note when it opens and when it closes. A connection is
 * turned away past the limit, or if its user is not allowed.
 */
#ifndef SERVER_NET_LISTENER_H
#define SERVER_NET_LISTENER_H

#include "server/net/access.h"

#include <nng/nng.h>
#include <stdatomic.h>
#include <sys/queue.h>
#include <uv.h>

struct listener_note {
    STAILQ_ENTRY(listener_note) link;
    uint32_t caller;
    uid_t user;
    bool opened; /* or else closed */
};

STAILQ_HEAD(listener_notes, listener_note);

/* The transport fills in the first group. */
struct listener {
    const struct access_policy *access;
    uv_async_t *wake_loop;
    uv_mutex_t *lock;
    struct listener_notes notes; /* under that lock; the transport takes and frees them */

    bool knows_users; /* it is on a Unix socket */
    atomic_llong connections;
    atomic_llong turned_away;
};

/* A port of 0 in `address` becomes the one that was chosen. */
recurd_status listener_start(struct listener *listener, nng_socket socket, struct address *address,
                             struct error *error);

#endif

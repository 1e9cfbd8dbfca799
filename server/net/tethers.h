/*
 * The daemon's side of protocol/wire/tether.h. A tether owns its caller's buffers and leases.
 *
 * When the socket closes, the buffers go. The leases go only once the process has ended, since it
 * closes its files before its kernels have stopped. They also go if it ends with the socket still
 * open in a child that it forked.
 */
#ifndef SERVER_NET_TETHERS_H
#define SERVER_NET_TETHERS_H

#include "protocol/wire/tether.h"
#include "server/net/access.h"
#include "server/request/buffers.h"

struct tether {
    LIST_ENTRY(tether) link;
    struct tethers *tethers;
    uint64_t token; /* 0 until the caller has greeted */
    bool cut;       /* it can no longer be named */
    const _Atomic uint32_t *signals;
    uint64_t descriptors_sent;
    LIST_HEAD(, buffer) buffers;
    int32_t buffer_count;

    int socket;
    int process; /* a pidfd, or -1 */
    uv_poll_t socket_watch;
    uv_poll_t process_watch;
    uv_timer_t grace; /* stands in for the pidfd */
    int open_handles;
};

struct tethers {
    const struct access_policy *access;
    struct cache *cache;
    struct sockaddr_un address;
    bool listening;
    int listener;
    uv_poll_t listener_watch;
    uv_timer_t pause;
    LIST_HEAD(, tether) all;
    int64_t count;
    int64_t max_count;
};

/*
 * Listens beside `address`, whose lock is held. RECURD_UNSUPPORTED if there can be no such socket.
 * After any outcome, and also if they are all zero, the tethers may be searched and closed.
 */
recurd_status tethers_open(struct tethers *tethers, uv_loop_t *loop, const struct address *address,
                           const struct access_policy *access, struct cache *cache,
                           int64_t max_count, struct error *error);
void tethers_close(struct tethers *tethers);

/* Returns NULL, with the error set, unless such a tether is connected. */
struct tether *tethers_find(const struct tethers *tethers, uint64_t token, struct error *error);

/* Sends a copy of the descriptor, and gives the number by which the caller will know it. */
recurd_status tether_pass(struct tether *tether, int descriptor, uint64_t *number,
                          struct error *error);

/* The tether takes a reference of its own, and gives it up again. */
void tether_add_buffer(struct tether *tether, struct buffer *buffer);
void tether_remove_buffer(struct tether *tether, struct buffer *buffer);
struct buffer *tether_find_buffer(const struct tether *tether, int64_t number, struct error *error);

#endif

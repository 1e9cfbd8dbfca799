/*
 * Makes a Unix socket's path safe to listen on, by creating its folders and locking PATH.lock. nng
 * deletes whatever is at the path unless a listener answers, so a regular file would be lost, and
 * two daemons that start together could both win. Both cases fail here instead.
 */
#ifndef SERVER_NET_SOCKET_PATH_H
#define SERVER_NET_SOCKET_PATH_H

#include "protocol/wire/address.h"

#include <sys/types.h>

struct socket_path {
    bool held;
    int lock_fd;
    char lock_path[ADDRESS_BYTES + sizeof ".lock"];
};

/* Creates missing folders, for a socket of this mode, and locks the path. Does nothing for tcp. */
recurd_status socket_path_claim(struct socket_path *claim, const struct address *address,
                                mode_t mode, struct error *error);
void socket_path_release(struct socket_path *claim);

#endif

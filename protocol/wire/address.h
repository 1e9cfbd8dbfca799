/*
 * Where a daemon listens. An address as a user types it becomes nng's URL; one that is neither a
 * path nor HOST:PORT is RECURD_INVALID, with the forms that would do.
 */
#ifndef PROTOCOL_WIRE_ADDRESS_H
#define PROTOCOL_WIRE_ADDRESS_H

#include "protocol/base/error.h"

#include <stdbool.h>

enum {
    ADDRESS_BYTES = 320
};

struct address {
    char url[ADDRESS_BYTES]; /* "ipc://PATH", "tcp://HOST:PORT" or "tls+tcp://HOST:PORT" */
    bool is_default;         /* then its folder must be private to this user */
};

/* Takes a URL, a bare path or a bare HOST:PORT. NULL gives this user's default. */
recurd_status address_parse(const char *text, struct address *address, struct error *error);

/* The socket's path, or NULL if the address is not ipc. */
const char *address_path(const struct address *address);

bool address_is_tls(const struct address *address);

/* The host of an address that is not ipc, without the brackets around an IPv6 one. */
void address_host(const struct address *address, char host[ADDRESS_BYTES]);

/* The folder that holds the socket. */
void address_folder(const struct address *address, char folder[ADDRESS_BYTES]);

/* Fails if the default's folder exists and another user could have put a socket there. */
recurd_status address_check_private(const struct address *address, struct error *error);

#endif

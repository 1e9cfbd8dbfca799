/*
 * The token that a client shows a daemon, and the authorities that it checks the daemon's
 * certificate against. Both are found once, at the connect, which fails if a file is unusable.
 */
#ifndef CLIENTS_C_CONNECTION_CREDENTIALS_H
#define CLIENTS_C_CONNECTION_CREDENTIALS_H

#include "protocol/base/limits.h"
#include "protocol/wire/address.h"

#include <limits.h>
#include <recurd/recurd.h>

/* Each is empty if there is none. */
struct credentials {
    char token[LIMIT_TOKEN_BYTES + 1];
    char ca_file[PATH_MAX];
};

/* From the options, or else the environment. No message quotes a token. */
recurd_status credentials_find(const recurd_connect_options *options, const struct address *address,
                               struct credentials *credentials, struct error *error);

#endif

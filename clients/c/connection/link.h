/*
 * One connection to a daemon, over nng. It is never remade and never sends a request twice: once
 * broken, it stays so. One thread at a time may use it. A negative time-out means no limit.
 */
#ifndef CLIENTS_C_CONNECTION_LINK_H
#define CLIENTS_C_CONNECTION_LINK_H

#include "protocol/wire/address.h"

#include <stddef.h>
#include <stdint.h>

struct link;
struct link_exchange; /* one request and its reply */

/* RECURD_FORKED in the child of a process that had used nng, which would abort there. */
recurd_status link_check_process(struct error *error);

/* With TLS, the daemon's certificate must be for its host, from an authority in `ca_file`. */
recurd_status link_open(const struct address *address, const char *ca_file, int64_t timeout_ms,
                        struct link **link, struct error *error);

/* Every exchange must have ended. */
void link_close(struct link *link);

bool link_is_broken(const struct link *link);

/* Makes an exchange, and room for its request at `*request`. */
recurd_status link_begin(struct link *link, size_t bytes, struct link_exchange **exchange,
                         char **request, struct error *error);

/* Returns once the request is next in line to be written. The time-out runs until the reply. */
recurd_status link_send(struct link_exchange *exchange, int64_t timeout_ms, struct error *error);

bool link_is_answered(struct link_exchange *exchange);

/* If the host has a core to spare, polls for the reply for up to `most_ns`. */
void link_stay_awake(struct link_exchange *exchange, int64_t most_ns);

/* A reply's bytes. They are the receiver's until link_free_message(), and may outlast the link. */
struct link_message {
    void *handle; /* NULL if there is no message */
    const void *data;
    size_t bytes;
};

recurd_status link_receive(struct link_exchange *exchange, struct link_message *reply,
                           struct error *error);
void link_free_message(struct link_message message);
void link_end(struct link_exchange *exchange);

#endif

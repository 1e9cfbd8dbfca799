/*
 * Payloads of any size, to and from the daemon. A small one travels in its message, and a larger
 * one as a parcel, with several pieces in flight. After a failure the parcel is discarded, unless
 * the daemon cannot be reached, which then drops it by itself. The client's lock must be held.
 */
#ifndef CLIENTS_C_CONNECTION_PARCEL_H
#define CLIENTS_C_CONNECTION_PARCEL_H

#include "clients/c/client.h"

/* A payload is its spans, one after another. */
struct span {
    void *data;
    size_t bytes;
};

/* Like client_ask(), for a request that has the spans as its `payload`, which is part of `body`. */
const void *parcel_ask(recurd_client *client, enum command command, const void *body,
                       struct payload *payload, const struct span *spans, size_t count,
                       struct error *error);

size_t parcel_bytes(const struct payload *payload);

/* Fills spans that add up to a reply's payload. It may end the client's latest reply. */
recurd_status parcel_receive(recurd_client *client, const struct payload *payload,
                             const struct span *spans, size_t count, struct error *error);

#endif

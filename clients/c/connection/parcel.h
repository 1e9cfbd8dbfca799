/* Payloads of any size, to and from the daemon. The client's lock must be held. */
#ifndef CLIENTS_C_CONNECTION_PARCEL_H
#define CLIENTS_C_CONNECTION_PARCEL_H

#include "clients/c/client.h"

/* A payload is its spans, one after another. */
struct span {
    void *data;
    size_t bytes;
};

/* Makes the payload for the next request, uploading it if it is large. Then call parcel_end(). */
recurd_status parcel_send(recurd_client *client, const struct span *spans, size_t count,
                          struct payload *payload, struct error *error);

/* Makes a reply's payload outlast the reply. Then call parcel_end(). */
recurd_status parcel_keep(const struct payload *given, struct payload *kept, struct error *error);

size_t parcel_bytes(const struct payload *payload);

/* Fills spans that add up to the payload. */
recurd_status parcel_receive(recurd_client *client, const struct payload *payload,
                             const struct span *spans, size_t count, struct error *error);

/* Frees the payload here and in the daemon, unless `outcome` says that the daemon is not there. */
void parcel_end(recurd_client *client, const struct payload *payload, recurd_status outcome);

#endif

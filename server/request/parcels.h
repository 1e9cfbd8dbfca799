/*
 * Parcels carry what is too large for a message: state files and attachments. Each belongs to one
 * connection, travels in pieces small enough for the loop to copy, and is dropped once it has gone
 * unused for the reply time-out, or its caller has hung up. All parcels share one budget, past
 * which a new one is `full`. Loop thread only.
 */
#ifndef SERVER_REQUEST_PARCELS_H
#define SERVER_REQUEST_PARCELS_H

#include "protocol/wire/command.h"

#include <sys/queue.h>
#include <uv.h>

struct intake;
struct request;

struct parcels {
    const struct intake *intake;
    LIST_HEAD(, parcel) all;
    uv_timer_t sweeper;
    uint64_t latest_number;
    int64_t count;
    size_t bytes;
};

void parcels_init(struct parcels *parcels, uv_loop_t *loop, const struct intake *intake);
void parcels_destroy(struct parcels *parcels);

/*
 * Gives the bytes of a request's payload, for the caller to free(); NULL if there are none. That
 * uses up a parcel, so look for a repeat first. A failure fills the request's error, as below.
 */
recurd_status parcels_take(struct request *request, const struct payload *payload, void **data,
                           size_t *bytes);

/* Takes memory from malloc(), whatever it returns, and fills the payload of the request's reply. */
recurd_status parcels_give(struct request *request, void *data, size_t bytes,
                           struct payload *payload);

#endif

/*
 * The memory through which a client's parts pass, with streams on the device of the caller's
 * tensors. It is kept between transfers, and made anew when it is too small or its daemon has gone.
 *
 * It is the first of these that can be had: a shared buffer on the GPU that both sides use; one in
 * host memory; or this process's own memory, from which the parts travel in messages. The client's
 * lock must be held.
 */
#ifndef CLIENTS_C_TRANSFER_STAGING_H
#define CLIENTS_C_TRANSFER_STAGING_H

#include "clients/c/connection/buffer.h"

enum {
    STAGING_MOST_PARTS = 8, /* that are in flight at once */
    STAGING_LANES = 2       /* parts take them in turn, so the bus works during a part's kernel */
};

struct staging_lane {
    struct device_stream *stream;

    /*
     * On a GPU, unless the staging's data is: room for one part. A kernel that read host memory
     * itself would keep the multiprocessors from the engine for the whole transfer.
     */
    char *scratch;
    size_t part_bytes;
};

struct staging {
    struct client_extension extension;
    struct device *device;
    struct staging_lane lanes[STAGING_LANES];
    struct device_event *events[STAGING_MOST_PARTS];

    recurd_buffer *buffer; /* NULL if the parts travel in messages */
    char *data;
    size_t bytes;
    bool is_pinned; /* here, as a buffer in host memory */
};

struct staging_need {
    struct device *device;
    size_t bytes;      /* for the parts of this transfer that are in flight at once */
    size_t most_bytes; /* that any transfer of these tensors could need; growth stops there */
    size_t part_bytes[STAGING_LANES]; /* of the largest part that any could have in each lane */
};

/* The staging stays the client's. */
recurd_status staging_obtain(recurd_client *client, struct staging_need need,
                             struct staging **staging, struct error *error);

/* After a request of unknown outcome, for which the daemon may still use the buffer. */
void staging_discard(recurd_client *client);

#endif

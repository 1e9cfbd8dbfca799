/*
 * Looking at a whole sequence in its turn, as open, lease and end_lease do. A leased sequence's
 * positions move on the device without the daemon, so they are read from there.
 */
#ifndef SERVER_COMMANDS_SEQUENCE_STATUS_H
#define SERVER_COMMANDS_SEQUENCE_STATUS_H

#include "server/request/request.h"

/* The request's state. */
struct sequence_status {
    bool created;                      /* by this request */
    enum tier tier;                    /* where it lay when the request was accepted */
    struct advance_progress *progress; /* of each layer, once it has been read; or NULL */
    struct standing layers[];
};

/* Queues a task on every layer, which reads the progress if the sequence is leased by now. */
recurd_status sequence_status_add(struct request *request, struct sequence *sequence,
                                  bool needs_slot, request_finish_fn *finish);

/* For `finish`: where each layer stands, after taking in what was read under a lease that lasts. */
struct wire_list sequence_status_standings(const struct request *request);

#endif

/*
 * Looking at a whole sequence in its turn, as open, lease and end_lease do. A leased sequence's
 * positions move on the device without the daemon, so they are read from there.
 */
#ifndef SERVER_COMMANDS_SEQUENCE_STATUS_H
#define SERVER_COMMANDS_SEQUENCE_STATUS_H

#include "server/commands/layer_op.h"

/* Queues an operation on every layer, which reads the progress if the sequence is leased by now. */
struct layer_op *sequence_status_add(struct request *request, struct sequence *sequence,
                                     void (*finish)(struct layer_op *op));

/* For `finish`: what was read, or NULL if nothing was. */
const struct advance_progress *sequence_status_progress(const struct layer_op *op);

/* For `finish`: where each layer stands, after taking in what was read under a lease that lasts. */
struct wire_list sequence_status_standings(const struct layer_op *op);

#endif

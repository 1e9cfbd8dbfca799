/*
 * Looking at a whole sequence in its turn, as open, lease and end_lease do. A leased sequence's
 * positions move on the device without the daemon, so they are read from there.
 */
#ifndef SERVER_COMMANDS_SEQUENCE_STATUS_H
#define SERVER_COMMANDS_SEQUENCE_STATUS_H

#include "server/commands/layer_op.h"

/* Queues a job on every layer, which reads the progress if the sequence is leased by now. */
struct job *survey_add(struct request *request, struct sequence *sequence,
                       void (*finish)(struct job *job));

/* For `finish`: what was read, or NULL if nothing was. */
const struct advance_progress *survey_progress(const struct job *job);

/* For `finish`: where each layer stands, after taking in what was read under a lease that lasts. */
struct wire_list survey_standings(const struct job *job);

#endif

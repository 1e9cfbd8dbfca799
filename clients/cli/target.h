/*
 * The layer and the sequences that a batch runs on: those named by --sequence, or temporary ones.
 *
 * target_find() looks for a model that exists. If there is none, target_open() defines one of the
 * file's shape; then it opens the sequences. A file that does not fit the layer is RECURD_CONFLICT.
 * A target starts as all zero, and needs target_close() after a failure too.
 */
#ifndef CLIENTS_CLI_TARGET_H
#define CLIENTS_CLI_TARGET_H

#include "clients/cli/batch.h"

struct target {
    size_t layer;
    struct op_shape shape; /* that layer's */
    recurd_sequence **sequences;
    bool *created;
    size_t count;
    bool temporary;
    bool own_model; /* the model is temporary too */
};

/* Sets the invocation's model and the layer, if --model or the first --sequence leads to one. */
recurd_status target_find(struct invocation *invocation, struct target *target,
                          struct error *error);
recurd_status target_open(struct invocation *invocation, const struct batch *batch,
                          struct target *target, struct error *error);

/* Deletes what is temporary, and unless `keep`, named sequences that target_open() created. */
void target_close(struct invocation *invocation, struct target *target, bool keep);

#endif

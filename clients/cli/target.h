/* The sequences that a batch runs on: those named by --sequence, or temporary ones. */
#ifndef CLIENTS_CLI_TARGET_H
#define CLIENTS_CLI_TARGET_H

#include "clients/cli/batch.h"

struct target {
    recurd_client *client;
    recurd_model *model;
    size_t layer;
    struct op_shape shape; /* that layer's */
    recurd_sequence **sequences;
    bool *created;
    size_t count;
    bool temporary;
    bool own_model; /* no one else knows its name */
};

/*
 * Finds or defines the model, and opens the sequences. `target` starts as all zero, and needs
 * target_close() after a failure too.
 */
recurd_status target_open(const struct invocation *invocation, const struct batch *batch,
                          struct target *target, struct error *error);

/* Deletes what is temporary, and unless `keep`, named sequences that target_open() created. */
void target_close(struct target *target, bool keep);

/* The shape of the layer that --model or --sequence, and --layer, point to. */
recurd_status target_find_shape(const struct invocation *invocation, struct op_shape *shape,
                                struct error *error);

#endif

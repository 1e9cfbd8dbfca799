/*
 * A model: its layers, their learned parameters, and the layout of its sequences' slots. A slot
 * holds every layer's `struct advance_progress`, then every layer's `struct op_layout` block. Apart
 * from the counts and the link, a model never changes, so any thread may read it.
 */
#ifndef CACHE_MODEL_H
#define CACHE_MODEL_H

#include "protocol/command.h"
#include "protocol/op.h"

#include <sys/queue.h>

struct model_layer {
    struct op_shape shape;
    struct tensor parameters[OP_INPUT_COUNT]; /* fp32, owned; the rank is 0 if absent */
    unsigned held;                            /* 1 << op_input for each that is present */
    size_t progress_offset;                   /* within a slot */
    size_t state_offset;                      /* of the block, which starts with the state */
};

struct model {
    LIST_ENTRY(model) link;
    char *name;
    char *revision;
    uint64_t instance; /* counts definitions, from 1 */
    bool deterministic;
    size_t slot_bytes;
    int64_t sequences;
    int64_t requests; /* that point to it while they are checked or run */
    int32_t layer_count;
    struct model_layer layers[];
};

/* Checks the definition and copies it. */
recurd_status model_create(const struct model_definition *definition, struct model **model,
                           struct error *error);
void model_destroy(struct model *model);

/* RECURD_CONFLICT, with the first difference, unless both are the same. */
recurd_status model_check_same(const struct model *defined, const struct model *offered,
                               struct error *error);

/* RECURD_CONFLICT if `revision` is neither NULL nor the model's. */
recurd_status model_check_revision(const struct model *model, const char *revision,
                                   struct error *error);

/* Without its parameters. */
struct layer_definition model_describe_layer(const struct model_layer *layer);

recurd_status model_check_layer(const struct model *model, int32_t layer, struct error *error);

#endif

/*
 * A model: its layers, their learned parameters, and the layout of its sequences' slots. A slot
 * holds every layer's `struct advance_progress`, then every layer's `struct op_layout` block; and,
 * on the device alone, the rings. Apart from the counts, the link and its file, a model never
 * changes once it is defined, so any thread may read it.
 * A definition with a bad name, shape or parameter is refused, naming the layer.
 */
#ifndef CACHE_OBJECTS_MODEL_H
#define CACHE_OBJECTS_MODEL_H

#include "protocol/formats/state_file.h"
#include "protocol/ops/op.h"
#include "protocol/wire/command.h"

#include <sys/queue.h>

enum {
    MODEL_FILES = 2 /* each whole, since without one no save of the model can be used */
};

struct model_layer {
    struct op_shape shape;
    struct tensor parameters[OP_INPUT_COUNT]; /* fp32, owned; the rank is 0 if absent */
    unsigned held;                            /* 1 << op_input for each that is present */
    size_t progress_offset;                   /* within a slot */
    size_t state_offset;                      /* of the block, which starts with the state */
    size_t ring_offset;
    size_t ring_bytes; /* 0 if its writes are never deferred */
};

struct model {
    LIST_ENTRY(model) link;
    char *tenant; /* that of its sequences too */
    char *name;
    char *revision;
    uint64_t instance; /* counts definitions, from 1 */
    bool deterministic;
    size_t slot_bytes; /* without the rings: what snapshots and files hold */
    size_t ring_bytes;
    size_t header_bytes; /* a bound on that of a state file, if it has a short id and no extras */
    size_t host_bytes;   /* that the model itself takes: its layers, parameters and definition */
    int64_t references;
    int64_t sequences;
    int64_t requests; /* that point to it while they are checked or run */

    struct wire_bytes definition;              /* the request that defines it, owned */
    struct disk_file *disk_files[MODEL_FILES]; /* NULL where it has none */
    bool writing;
    bool undefined;

    int32_t layer_count;
    struct model_layer layers[];
};

/* Checks the definition and copies it. The model has one reference. */
recurd_status model_create(const char *tenant, const struct model_definition *definition,
                           struct model **model, struct error *error);
struct model *model_retain(struct model *model);
void model_release(struct model *model);

/* A request that points to the model keeps it from being undefined. */
static inline void model_enter_request(struct model *model)
{
    model->requests++;
}

static inline void model_leave_request(struct model *model)
{
    model->requests--;
}

/* The room that a slot takes on the device. */
static inline size_t model_device_bytes(const struct model *model)
{
    return model->slot_bytes + model->ring_bytes;
}

/* The same for a snapshot of `bytes`. Its attachments, if it has any, lie in place of the rings. */
static inline size_t model_snapshot_device_bytes(const struct model *model, size_t bytes)
{
    return bytes > model_device_bytes(model) ? bytes : model_device_bytes(model);
}

/* RECURD_CONFLICT, with the first difference, unless both are the same. */
recurd_status model_check_same(const struct model *defined, const struct model *offered,
                               struct error *error);

/* RECURD_CONFLICT if `revision` is neither NULL nor the model's. */
recurd_status model_check_revision(const struct model *model, const char *revision,
                                   struct error *error);

/* Without its parameters. */
struct layer_definition model_describe_layer(const struct model_layer *layer);

/*
 * The slot as a state file describes it. `positions` and `drafts` may be NULL. The caller frees
 * `slot->layers`.
 */
recurd_status model_describe_slot(const struct model *model, const int64_t *positions,
                                  const struct state_draft *drafts, struct state_slot *slot,
                                  struct error *error);

recurd_status model_check_layer(const struct model *model, int32_t layer, struct error *error);

#endif

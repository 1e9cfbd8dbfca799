/* The commands, and the request and reply of each. docs/reference/protocol.md gives their meaning.
 */
#ifndef PROTOCOL_WIRE_COMMAND_H
#define PROTOCOL_WIRE_COMMAND_H

#include "protocol/ops/op.h"
#include "protocol/wire/wire.h"

enum command {
    COMMAND_HELLO,
    COMMAND_PING,
    COMMAND_INFO,
    COMMAND_DEFINE,
    COMMAND_DESCRIBE,
    COMMAND_UNDEFINE,
    COMMAND_OPEN,
    COMMAND_LIST,
    COMMAND_DELETE,
    COMMAND_GET_STATE,
    COMMAND_SET_STATE,
    COMMAND_ADVANCE,
    COMMAND_CREATE_BUFFER,
    COMMAND_FREE_BUFFER,
    COMMAND_ATTACH,
    COMMAND_MAP_POOL,
    COMMAND_LEASE,
    COMMAND_END_LEASE,
    COMMAND_UPLOAD,
    COMMAND_DOWNLOAD,
    COMMAND_DISCARD,
    COMMAND_CHECKPOINT,
    COMMAND_SAVE,
    COMMAND_CHECKPOINTS,
    COMMAND_GET_CARGO,
    COMMAND_FORK,
    COMMAND_REWIND,
    COMMAND_LOOKUP,
    COMMAND_PIN,
    COMMAND_PREFETCH,
    COMMAND_OFFLOAD,
    COMMAND_EXPORT,
    COMMAND_IMPORT,
    COMMAND_COMMIT,
    COMMAND_STATS,
    COMMAND_METRICS,
    COMMAND_COUNT
};

struct hello_request {
    int32_t version;
    const char *token;
};

struct hello_reply {
    int32_t version;
    int64_t max_message_bytes;
    int64_t max_in_flight;
    int64_t max_in_flight_bytes;
    int64_t max_advances;
    int64_t max_rows;
    int64_t max_id_bytes;
    const char *tenant;
};

struct info_reply {
    const char *version;
    const char *device;
    const char *device_name;
    const char *fallback_cause;
    int64_t uptime_ms;
    int64_t connections;
    int64_t models;
    int64_t sequences;
    int64_t max_sequences;
    int64_t budget_bytes;
    int64_t overhead_bytes;
    int64_t slot_bytes;
    int64_t free_bytes;
    int64_t requests;
    int64_t failures;
    int64_t launches;
    int64_t launched_rows;
    int64_t tokens;
    int64_t leases;
    int64_t buffers;
    int64_t device_buffer_bytes;
    int64_t host_buffer_bytes;
    bool mps;
};

struct metrics_reply {
    struct wire_list samples; /* named double */
};

struct layer_definition {
    const char *op;
    int32_t key_heads;
    int32_t value_heads;
    int32_t key_dim;
    int32_t value_dim;
    struct wire_list parameters; /* named struct tensor */
    int32_t num_householder;
    int32_t conv_width;
    int32_t spare_bytes;
    const char *state_type; /* NULL is fp32 */
};

/* The request of `define`, and the reply of `describe`. */
struct model_definition {
    const char *model;
    const char *revision;
    struct wire_list layers; /* struct layer_definition */
    bool deterministic;
};

/* The request of `describe` and of `undefine`. */
struct model_request {
    const char *model;
};

struct open_request {
    const char *model;
    const char *revision;
    const char *id;
    const char *mode;
};

/* Where one layer of one sequence stands. The reply of `set_state`, and part of others. */
struct standing {
    const char *status;
    int64_t position;
    int64_t changes;
    int32_t drafted; /* tokens that wait for a commit */
};

struct open_reply {
    uint64_t epoch;
    bool created;
    struct wire_list layers; /* struct standing */
    const char *tier;        /* where it lay */
};

struct list_request {
    const char *model;
    int64_t cursor;
};

struct list_entry {
    const char *id;
    const char *model;
    int64_t position;
    int64_t bytes;
    bool whole;
    bool poisoned;
    bool leased;
    bool lost;
    const char *tier; /* the fastest that holds it: "device", "host", "disk" or "store" */
    bool pinned;
    int32_t drafted; /* the most of any layer */
    int64_t checkpoints;
    struct wire_optional saved; /* the position of its latest save */
};

struct list_reply {
    struct wire_list sequences; /* struct list_entry */
    struct wire_optional cursor;
};

struct delete_request {
    const char *id;
    uint64_t epoch;
};

/* Where the caller believes one layer of a sequence to stand. Without an id it is padding. */
struct claim {
    const char *id;
    uint64_t epoch;
    struct wire_optional changes;
    struct wire_optional position;
    uint64_t tag; /* tells one writer's requests from another's that are otherwise the same */
    bool chained; /* the previous change must have had this tag */
};

struct get_state_request {
    const char *id;
    uint64_t epoch;
    int32_t layer;
    bool state_v_first;
    const char *part; /* "state", the default, "window" or "spare" */
};

struct get_state_reply {
    struct tensor state;
    int64_t position;
    int64_t changes;
};

struct set_state_request {
    struct claim sequence;
    int32_t layer;
    struct tensor state;
    bool state_v_first;
    struct wire_optional position;
    const char *part;
};

/* A place in one of the caller's buffers. No buffer has the number 0. */
struct shared_place {
    int64_t buffer;
    int64_t offset;
};

struct shared_tensor {
    const char *dtype;
    struct wire_list shape; /* int64_t */
    int64_t buffer;
    int64_t offset;
    int64_t token_stride;
};

struct advance_entry {
    const char *model;
    int32_t layer;
    struct wire_list sequences;  /* struct claim */
    struct wire_list cu_seqlens; /* int32_t */
    struct wire_list inputs;     /* named struct tensor */
    struct wire_list options;    /* named double */
    const char *kernel;
    const char *context_parallel;
    struct wire_list shared_inputs; /* named struct shared_tensor */
    struct shared_place output;     /* if there is one, the advance takes the shared path */
    bool draft;                     /* the states stay as they are until a commit */
};

/* The inputs are ready once this one of the tether's signals holds the value, which is not 0. */
struct ready_signal {
    int64_t index;
    int64_t value;
    int64_t timeout_ms;
};

struct advance_request {
    struct wire_list advances; /* struct advance_entry */
    uint64_t tether;
    struct ready_signal ready;
};

struct advance_result {
    const char *kernel;
    struct wire_list sequences; /* struct standing */
};

/* The outputs are written first, so their place in a message does not depend on the outcome. */
struct advance_reply {
    struct wire_list outputs; /* struct tensor */
    struct wire_list results; /* struct advance_result */
};

struct create_buffer_request {
    uint64_t tether;
    const char *memory;
    int64_t bytes;
};

struct create_buffer_reply {
    int64_t buffer;
    int64_t bytes;       /* to map */
    const char *device;  /* "cpu", or the GPU's UUID; that of the daemon, also for host memory */
    uint64_t descriptor; /* the number under which it was sent over the tether */
};

struct free_buffer_request {
    uint64_t tether;
    int64_t buffer;
};

struct attach_request {
    uint64_t tether;
    const char *model;
    const char *revision;
};

struct layer_layout {
    int64_t progress_offset;
    int64_t state_offset;
    struct layer_definition definition;
    int64_t ring_offset;
    int64_t ring_bytes; /* 0 if the layer has no ring */
};

struct attach_reply {
    const char *device;
    int32_t layout_version;
    int64_t pool_bytes;
    int32_t slot_count;
    uint64_t instance;       /* tells the model from a later one of its name */
    struct wire_list layers; /* struct layer_layout */
    bool deterministic;
};

struct map_pool_request {
    uint64_t tether;
    int64_t offset;
};

struct map_pool_reply {
    int64_t bytes;
    uint64_t descriptor;
};

/* The request of `lease` and of `end_lease`. */
struct lease_request {
    uint64_t tether;
    const char *id;
    uint64_t epoch;
    uint64_t instance;
};

/* Likewise the reply. */
struct lease_reply {
    int32_t slot;
    int64_t offset;
    int64_t bytes;
    struct wire_list layers; /* struct standing */
};

#include "protocol/wire/command_cache.h"

const char *command_name(enum command command);

/* `body` is the command's request or reply struct, or NULL for none. */
void command_write_request(struct wire_writer *writer, enum command command, const void *body);

/* The same, to be refused unless it can start within `deadline_ms` of arriving. 0 is none. */
void command_write_timed_request(struct wire_writer *writer, enum command command, const void *body,
                                 int64_t deadline_ms);

/* `failure` is NULL for success. */
void command_write_reply(struct wire_writer *writer, enum command command, const void *body,
                         const struct error *failure);

/* A request may hold nothing unknown. `*body` belongs to the document. */
recurd_status command_read_request(struct wire_document *document, enum command *command,
                                   const void **body, int64_t *deadline_ms, struct error *error);

/* Returns the reply's status. `*body` is NULL if a failure came without one. */
recurd_status command_read_reply(struct wire_document *document, enum command command,
                                 const void **body, struct error *error);

/* Finds the layer's operator, and checks its sizes. */
recurd_status command_layer_shape(const struct layer_definition *layer, struct op_shape *shape,
                                  struct error *error);

/* The other way, without parameters. Its strings are static. */
struct layer_definition command_describe_layer(const struct op_shape *shape);

/* A piece of a layer's block, as `get_state` and `set_state` see it. */
struct layer_part {
    struct tensor shape; /* fp32, without data; spare bytes are words whose bits are kept */
    size_t offset;       /* in the block */
    bool is_state;
    bool is_spare;
    bool v_first;
};

recurd_status command_layer_part(const struct op_shape *shape, const char *name, bool v_first,
                                 struct layer_part *part, struct error *error);

/* Checks that cu_seqlens, or its absence, divides `tokens` among the advance's sequences. */
recurd_status command_check_lengths(const struct advance_entry *advance, int64_t tokens,
                                    struct error *error);

/* Where sequence `index` starts among the packed tokens. One past the last gives `tokens`. */
int32_t command_row_start(const struct advance_entry *advance, int64_t tokens, size_t index);

#endif

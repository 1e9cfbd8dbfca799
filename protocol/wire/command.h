/*
 * The protocol's commands and messages as C types, made from schema.h, and the functions that
 * encode and decode them. Decoding fails on a missing, mistyped or (in a request) unknown field,
 * with a message that names it. The checks that both ends make of a message are here too.
 */
#ifndef PROTOCOL_WIRE_COMMAND_H
#define PROTOCOL_WIRE_COMMAND_H

#include "protocol/ops/op.h"
#include "protocol/wire/wire.h"

#define MESSAGE(name, fields)                                                                      \
    typedef struct name {                                                                          \
        fields                                                                                     \
    } wire_##name##_t;                                                                             \
    extern const struct wire_type wire_##name;
#define MUST(type, member) wire_##type##_t member;
#define MAY(type, member) wire_##type##_t member;
#define MUST_LIST(type, member) struct wire_list member;
#define MAY_LIST MUST_LIST
#define MUST_MAP MUST_LIST
#define MAY_MAP MUST_LIST
#include "protocol/wire/schema.h"
#undef MESSAGE
#undef MUST
#undef MAY
#undef MUST_LIST
#undef MAY_LIST
#undef MUST_MAP
#undef MAY_MAP

#define COMMAND_CONSTANT(constant, ...) COMMAND_##constant,
enum command {
    COMMANDS(COMMAND_CONSTANT) COMMAND_COUNT
};

/* Who may send a command. docs/guides/access.md has the rules. */
enum command_right {
    RIGHT_NONE,   /* nobody: a row must name one of the others */
    RIGHT_GREET,  /* a caller that has a valid token, or shows one in this request */
    RIGHT_USE,    /* a caller that has a valid token, if the daemon needs any */
    RIGHT_ATTACH, /* such a caller, if it is also trusted with every sequence in the pool */
    RIGHT_OWN     /* such a caller, if it is the daemon's user or root, who can read its files */
};

struct command_spec {
    const char *name;
    enum command_right right;
    const struct wire_type *request;
    const struct wire_type *reply;
};

extern const struct command_spec command_table[COMMAND_COUNT];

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

/*
 * The msgpack codec. A `wire_type` describes a C value, and both directions follow from it, so a
 * message is a plain struct and a table.
 */
#ifndef PROTOCOL_WIRE_WIRE_H
#define PROTOCOL_WIRE_WIRE_H

#include "protocol/base/error.h"
#include "protocol/base/tensor.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum wire_kind {
    WIRE_BOOL,     /* bool */
    WIRE_INT32,    /* int32_t, not negative */
    WIRE_INT64,    /* int64_t, not negative */
    WIRE_OPTIONAL, /* struct wire_optional: an int64_t for which 0 is not the same as absent */
    WIRE_BITS,     /* uint64_t; a negative number stands for its two's complement */
    WIRE_NUMBER,   /* double; an integer or a boolean is taken too */
    WIRE_TEXT,     /* const char *: UTF-8 without a NUL */
    WIRE_BYTES,    /* struct wire_bytes: a bin */
    WIRE_TENSOR,   /* struct tensor */
    WIRE_LIST,     /* struct wire_list: an array */
    WIRE_NAMED,    /* struct wire_list with names: a map whose keys the sender chooses */
    WIRE_RECORD    /* a struct: a map whose keys are known */
};

struct wire_optional {
    bool present;
    int64_t value;
};

struct wire_bytes {
    const void *data; /* not aligned; NULL leaves a hole, as in a tensor */
    size_t length;
};

struct wire_list {
    const void *items;
    size_t count;
    const char *const *names;
};

struct wire_type {
    enum wire_kind kind;
    size_t bytes;
    const struct wire_type *item;    /* of a list */
    const struct wire_field *fields; /* of a record, up to one without a name; at most 32 */
};

/* A field that is not required is left out while it is zero, and is zero if absent or nil. */
struct wire_field {
    const char *name;
    size_t offset;
    const struct wire_type *type;
    bool required;
};

extern const struct wire_type wire_bool, wire_int32, wire_int64, wire_optional, wire_bits,
    wire_number, wire_text, wire_bytes, wire_tensor;

/* Writing */

/*
 * Bytes past `capacity` are counted but not written, so a writer that is all zero measures. A
 * tensor without data leaves a hole: its bytes are passed over untouched, for someone else to fill.
 */
struct wire_writer {
    char *buffer;
    size_t capacity;
    size_t length;
    void **holes; /* NULL, or receives each hole's address */
    size_t hole_count;
};

struct wire_part {
    const struct wire_type *record;
    const void *value; /* NULL leaves the part out */
};

/* Writes one map that holds the fields of both records, in order. */
void wire_write(struct wire_writer *writer, struct wire_part first, struct wire_part second);

/* Reading */

struct wire_document;

/* Checks the framing and the limits, and parses. `bytes` must outlive the document. */
recurd_status wire_parse(const void *bytes, size_t length, struct wire_document **document,
                         struct error *error);
void wire_free(struct wire_document *document);

/*
 * Reads the top-level map as `record`. What `*value` points to belongs to the document. If `others`
 * is NULL, unknown keys are ignored at every level; otherwise they are refused, except for the
 * fields of `others` at the top.
 */
recurd_status wire_read(struct wire_document *document, const struct wire_type *record,
                        const struct wire_type *others, const void **value, struct error *error);

/* The check that wire_parse() makes before anything is allocated. */
recurd_status wire_check_framing(const void *bytes, size_t length, struct error *error);

#endif

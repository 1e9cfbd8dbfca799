/*
 * The msgpack codec. A `wire_type` describes a C value, and both directions follow from it, so a
 * message is a plain struct and a table. Writing cannot fail. Reading first checks the framing and
 * the limits, then parses into a document, and then fills structs that the document owns; it fails
 * with the path of the value that is wrong.
 */
#ifndef PROTOCOL_WIRE_WIRE_H
#define PROTOCOL_WIRE_WIRE_H

#include "protocol/base/error.h"
#include "protocol/base/tensor.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum wire_kind {
    WIRE_BOOL,
    WIRE_INT32,    /* not negative */
    WIRE_INT64,    /* not negative */
    WIRE_OPTIONAL, /* the same, where 0 is not the same as absent */
    WIRE_BITS,     /* 64 of them; a negative number stands for its two's complement */
    WIRE_NUMBER,   /* a float; an integer or a boolean is taken too */
    WIRE_TEXT,     /* UTF-8 without a NUL */
    WIRE_BYTES,    /* a bin */
    WIRE_TENSOR,
    WIRE_STRUCT /* a map whose keys are known */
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

/* The C type of each kind, under the name that schema.h uses. */
typedef bool wire_bool_t;
typedef int32_t wire_int32_t;
typedef int64_t wire_int64_t;
typedef struct wire_optional wire_optional_t;
typedef uint64_t wire_bits_t;
typedef double wire_number_t;
typedef const char *wire_text_t;
typedef struct wire_bytes wire_bytes_t;
typedef struct tensor wire_tensor_t;

struct wire_type {
    enum wire_kind kind;
    size_t bytes;
    const struct wire_field *(*fields)(void); /* of a struct: at most 32, and one without a name */
};

/* How many values a field has. A list or a map is a struct wire_list, a map's with names. */
enum wire_form {
    WIRE_ONE,
    WIRE_LIST,
    WIRE_MAP
};

/* A field that is not required is left out while it is zero, and is zero if absent or nil. */
struct wire_field {
    const char *name;
    size_t offset;
    const struct wire_type *type;
    bool required;
    enum wire_form form;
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
    const struct wire_type *type;
    const void *value; /* NULL leaves the part out */
};

/* Writes one map that holds the fields of both structs, in order. */
void wire_write(struct wire_writer *writer, struct wire_part first, struct wire_part second);

/* Reading */

struct wire_document;

/* Checks the framing and the limits, and parses. `bytes` must outlive the document. */
recurd_status wire_parse(const void *bytes, size_t length, struct wire_document **document,
                         struct error *error);
void wire_free(struct wire_document *document);

/* Zeroed memory, aligned to 8 bytes, that is freed with the document. NULL if there is none. */
void *wire_allocate(struct wire_document *document, size_t bytes);

/*
 * Reads the top-level map as `type`. What `*value` points to belongs to the document. If `others`
 * is NULL, unknown keys are ignored at every level; otherwise they are refused, except for the
 * fields of `others` at the top.
 */
recurd_status wire_read(struct wire_document *document, const struct wire_type *type,
                        const struct wire_type *others, const void **value, struct error *error);

/* The check that wire_parse() makes before anything is allocated. */
recurd_status wire_check_framing(const void *bytes, size_t length, struct error *error);

#endif

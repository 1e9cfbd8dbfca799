/*
 * The safetensors format: eight bytes of length, a JSON header, then the tensors' bytes.
 * This module works on memory; reading and writing files is its callers' business.
 */
#ifndef PROTOCOL_FORMATS_SAFETENSORS_H
#define PROTOCOL_FORMATS_SAFETENSORS_H

#include "protocol/base/error.h"

#include <jansson.h>
#include <stddef.h>
#include <stdint.h>

enum {
    SAFETENSORS_MAX_RANK = 8,
    SAFETENSORS_LENGTH_BYTES = 8 /* the first ones, which tell how long the header is */
};

struct safetensors_entry {
    const char *name;
    const char *type; /* as the format spells it: "F32", "BF16", "I64", ... */
    int32_t rank;
    int64_t shape[SAFETENSORS_MAX_RANK];
    const void *data; /* little-endian, and not necessarily aligned */
    size_t bytes;
    size_t offset; /* from the end of the header; set by parsing */
};

struct safetensors {
    struct safetensors_entry *entries; /* in the order of their data */
    size_t count;
    json_t *header; /* owns the names and the metadata */
};

/* Checks the whole file. The entries point into `bytes`. After a failure there is nothing to free.
 */
recurd_status safetensors_parse(const void *bytes, size_t size, struct safetensors *file,
                                struct error *error);
void safetensors_free(struct safetensors *file);

/*
 * For a reader that has only the start of a file of `size` bytes. The first call needs `available`
 * to be more than SAFETENSORS_LENGTH_BYTES, if the file is, and says how many bytes the second
 * needs. The entries then have no data.
 */
recurd_status safetensors_header_bytes(const void *bytes, size_t available, size_t size,
                                       size_t *header_bytes, struct error *error);
recurd_status safetensors_parse_header(const void *bytes, size_t header_bytes, size_t size,
                                       struct safetensors *file, struct error *error);

/* Sets an entry's bytes from its type and shape, which it checks. */
recurd_status safetensors_measure(struct safetensors_entry *entry, struct error *error);

/* The same, after setting the shape from a JSON list; and such a list, or NULL without memory. */
recurd_status safetensors_read_shape(const json_t *shape, struct safetensors_entry *entry,
                                     struct error *error);
json_t *safetensors_shape(const struct safetensors_entry *entry);

/* These return NULL if there is no such thing. */
const struct safetensors_entry *safetensors_find(const struct safetensors *file, const char *name);
const char *safetensors_metadata(const struct safetensors *file, const char *key);

/* The name of one of our element types in this format. dtype_parse() reads it back. */
const char *safetensors_type(recurd_dtype dtype);

/*
 * Makes what precedes the data in a file whose tensors follow in this order, for the caller to
 * free(). `metadata` is NULL or an object of strings. The data starts at a multiple of `alignment`.
 */
recurd_status safetensors_prefix(const struct safetensors_entry *entries, size_t count,
                                 json_t *metadata, size_t alignment, void **prefix, size_t *bytes,
                                 struct error *error);

#endif

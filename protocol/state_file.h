/*
 * A state file: one sequence at rest, as safetensors. docs/cache.md gives the format. This module
 * works on memory, and any thread may call it; reading and writing files is its callers' business.
 *
 *   header | the slot's image | token ids | attachments | drafts
 *
 * A stored file's header ends on a multiple of STATE_FILE_ALIGNMENT, and its data begins with the
 * slot byte for byte, so that it can be read straight into pinned memory. An exported file has only
 * the tensors. A reader finds them by name, and so takes both, and those that other tools wrote.
 */
#ifndef PROTOCOL_STATE_FILE_H
#define PROTOCOL_STATE_FILE_H

#include "protocol/op.h"
#include "protocol/safetensors.h"

enum {
    STATE_FILE_VERSION = 1,
    STATE_FILE_ALIGNMENT = 4096,
    STATE_FILE_LENGTH_BYTES = SAFETENSORS_LENGTH_BYTES
};

/* Drafted tokens that wait for their commit. Only server/draft.c looks into the bytes. */
struct state_draft {
    int32_t tokens; /* 0 if there are none */
    const void *data;
    size_t bytes;
};

struct state_layer {
    struct op_shape shape;
    size_t offset; /* of its block in the image; these rise from layer to layer */
    int64_t position;
    struct state_draft draft;
};

/* A model's slot, and where one sequence stands in it. */
struct state_slot {
    const char *model;
    const char *revision;
    const struct state_layer *layers;
    size_t layer_count;
    size_t bytes;
};

struct state_contents {
    struct state_slot slot;
    const void *image;
    const char *id; /* may be NULL, like the salt and the notes */
    const char *salt;
    const void *tokens; /* little-endian int32_t */
    size_t token_count;
    const struct safetensors_entry *attachments; /* under their own names */
    size_t attachment_count;
    json_t
        *notes; /* an object of strings: metadata of the caller's own, which is checksummed too */
};

/* Writing */

struct state_piece {
    const void *data;
    size_t bytes;
};

/* A file, as pieces to write in order. The first is the header, and the second the image. */
struct state_encoding {
    struct state_piece *pieces;
    size_t piece_count;
    size_t bytes;
};

/* Reads all of the contents, for the checksums. The pieces point into them, but for the header. */
recurd_status state_file_encode(const struct state_contents *contents,
                                struct state_encoding *encoding, struct error *error);
void state_encoding_free(struct state_encoding *encoding);

/* A whole file for the caller to free(). `dtype` is NULL to keep each state's own type. */
recurd_status state_file_export(const struct state_contents *contents, bool v_first,
                                const recurd_dtype *dtype, void **file, size_t *bytes,
                                struct error *error);

/* Reading. What is wrong with a file is RECURD_DAMAGED; a later version is RECURD_UNSUPPORTED. */

struct state_file {
    struct safetensors tensors; /* each entry's `offset` counts from the end of the header */
    size_t header_bytes;
    size_t data_bytes;

    int32_t version;
    const char *model;
    const char *revision;
    const char *id;   /* may be NULL */
    const char *salt; /* likewise */
    bool v_first;
    size_t layer_count;
    int64_t *positions;
    int32_t *drafted;   /* each layer's count of drafted tokens */
    size_t image_bytes; /* 0 unless the data begins with a slot's image */

    json_t *operators; /* may be NULL */
    json_t *checksums; /* NULL if it has none, which is never so for a file that recurd wrote */
};

/* From the first STATE_FILE_LENGTH_BYTES of a file of `file_bytes`: where its data starts. */
recurd_status state_file_header_bytes(const void *start, size_t file_bytes, size_t *header_bytes,
                                      struct error *error);

/*
 * Parses and checks the header, which is not needed afterwards, and that the file has the length
 * that it calls for. After a failure there is nothing to free.
 */
recurd_status state_file_open(const void *header, size_t header_bytes, size_t file_bytes,
                              struct state_file *file, struct error *error);
void state_file_close(struct state_file *file);

/*
 * Checks the tensors that end within (`from`, `to`] of the data, so that a reader can check each
 * part as it arrives. `data` holds the data from `data_offset` on, which must cover those tensors.
 */
recurd_status state_file_verify(const struct state_file *file, const void *data, size_t data_offset,
                                size_t from, size_t to, struct error *error);

/* Opens a file that is all in memory, and checks all of it. `*data` is where its data starts. */
recurd_status state_file_parse(const void *bytes, size_t size, struct state_file *file,
                               const void **data, struct error *error);

/* RECURD_CONFLICT, naming both, if the file is of another model, revision or shape. */
recurd_status state_file_check_slot(const struct state_file *file, const struct state_slot *slot,
                                    struct error *error);

/* For a file that passed that check: whether its data begins with this very slot's image. */
bool state_file_has_image(const struct state_file *file, const struct state_slot *slot);

/*
 * Otherwise, and to import: makes the image from the tensors, whatever their layout and type. All
 * else in it is zero, the positions too. RECURD_NON_FINITE if it would hold an infinity or a NaN.
 */
recurd_status state_file_make_image(const struct state_file *file, const void *data,
                                    const struct state_slot *slot, void *image,
                                    struct error *error);

/* These return NULL if the file has no such thing. */
const struct safetensors_entry *state_file_tokens(const struct state_file *file);
const struct safetensors_entry *state_file_draft(const struct state_file *file, size_t layer);

/* The name of the attachment that one of `file->tensors` is, or NULL if it is none. */
const char *state_file_attachment_name(const struct safetensors_entry *entry);

#endif

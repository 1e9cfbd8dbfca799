/*
 * A state file: one sequence at rest, as safetensors. docs/reference/formats.md gives the format.
 * This module works on memory, and any thread may call it; reading and writing files is its
 * callers' business.
 *
 *   header | the slot's snapshot | attachments | token ids | context | drafts
 *
 * A stored file's header ends on a multiple of STATE_FILE_ALIGNMENT, and its data begins with the
 * slot byte for byte, so that it can be read straight into pinned memory. An exported file has only
 * the tensors. A reader finds them by name, and so takes both, and those that other tools wrote.
 *
 * A link has no snapshot and no attachments. It names the stored file that has them, by number.
 *
 * A page's file has the same form, with the page's bytes in place of the snapshot. A stored state
 * names its last page, and each page names the one before it. An export holds its pages itself.
 */
#ifndef PROTOCOL_FORMATS_STATE_FILE_H
#define PROTOCOL_FORMATS_STATE_FILE_H

#include "protocol/formats/cargo.h"
#include "protocol/ops/op.h"

enum {
    STATE_FILE_VERSION = 2, /* the latest; a file that needs nothing newer is written as 1 */
    STATE_FILE_ALIGNMENT = 4096,
    STATE_FILE_LENGTH_BYTES = SAFETENSORS_LENGTH_BYTES
};

/* A SHA-256 of all that produced a page. No page has the name that is all zero. */
struct page_name {
    uint8_t bytes[32];
};

struct page_name_text {
    char text[2 * sizeof(struct page_name) + 1];
};

struct page_name_text page_name_text(const struct page_name *name);
bool page_name_parse(const char *text, struct page_name *name);
bool page_name_is_set(const struct page_name *name);

/* Drafted tokens that wait for their commit. Only server/commands/draft.c looks into the bytes. */
struct state_draft {
    int32_t tokens; /* 0 if there are none */
    const void *data;
    size_t bytes;
};

struct state_layer {
    struct op_shape shape;
    size_t offset; /* of its block in the snapshot; these rise from layer to layer */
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
    const void *snapshot; /* like all data here, it is read only by an export */
    const char *id;       /* may be NULL, like the salt and the notes */
    const char *salt;
    const void *tokens; /* little-endian int32_t */
    size_t token_count;
    const struct safetensors_entry *attachments; /* under their own names */
    size_t attachment_count;
    const struct page_name *attachment_pages; /* NULL, or the page that holds each instead */
    struct context context;

    struct page_name name;  /* only for a page's file, whose slot has no layers */
    struct page_name below; /* a stored state's last page, or the page before a page */
    struct paging paging;
    bool tokens_are_paged; /* the pages hold the token ids */
    const void *pages;     /* a page's bytes, or those of all an export's pages */
    size_t page_bytes;

    uint64_t base; /* for a link; else 0 */
    json_t *notes; /* an object of strings: metadata of the caller's own, checksummed too */
};

/* Writing */

/* Makes the header of a stored file from data that passes by in pieces. */
struct state_writer;

/* Says how long the header and the data will be. The contents are not needed afterwards. */
recurd_status state_writer_begin(const struct state_contents *contents,
                                 struct state_writer **writer, size_t *header_bytes,
                                 size_t *data_bytes, struct error *error);

/* Takes the data's next bytes, in the order above. */
void state_writer_feed(struct state_writer *writer, const void *data, size_t bytes);

/* Fills in `header_bytes`, once all of the data has been fed. */
recurd_status state_writer_finish(struct state_writer *writer, void *header, struct error *error);
void state_writer_free(struct state_writer *writer);

/* A whole file for the caller to free(). `dtype` is NULL to keep each state's own type. */
recurd_status state_file_export(const struct state_contents *contents, bool v_first,
                                const recurd_dtype *dtype, void **file, size_t *bytes,
                                struct error *error);

/* Reading. What is wrong with a file is RECURD_DAMAGED; a later version is RECURD_UNSUPPORTED. */

/* Sums tensors whose bytes come one after another, in pieces of any size. */
struct state_summer {
    const struct safetensors_entry *entry; /* the one in progress */
    const struct safetensors_entry *end;
    size_t fed;
    void *hash;
};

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
    int32_t *drafted;      /* each layer's count of drafted tokens */
    uint64_t base;         /* 0 unless it is a link */
    size_t snapshot_bytes; /* 0 unless the data begins with a slot's snapshot */

    struct page_name name; /* these four are as in struct state_contents */
    struct page_name below;
    struct paging paging;
    bool tokens_are_paged;

    /* Attachments that lie in pages. Their offsets are as if they lay one after another. */
    struct safetensors_entry *paged_attachments;
    struct page_name *attachment_pages; /* not set for one without bytes */
    size_t paged_attachment_count;
    json_t *attachment_list; /* owns their strings */

    json_t *operators; /* may be NULL */
    json_t *checksums; /* NULL if it has none, which is never so for a file that recurd wrote */
    struct state_summer summer; /* of state_file_feed() */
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

/* Checks one of the file's tensors, whose bytes are at `data`. */
recurd_status state_file_verify(const struct state_file *file,
                                const struct safetensors_entry *entry, const void *data,
                                struct error *error);

/* Takes the data's next bytes, from its start, and checks each tensor as its last passes by. */
recurd_status state_file_feed(struct state_file *file, const void *data, size_t bytes,
                              struct error *error);

/* Opens a file that is all in memory, and checks all of it. Its entries then have their data. */
recurd_status state_file_parse(const void *bytes, size_t size, struct state_file *file,
                               struct error *error);

/* RECURD_CONFLICT, naming both, if the file is of another model, revision or shape. */
recurd_status state_file_check_slot(const struct state_file *file, const struct state_slot *slot,
                                    struct error *error);

/* For a file that passed that check: whether its data begins with this very slot's snapshot. */
bool state_file_has_snapshot(const struct state_file *file, const struct state_slot *slot);

/*
 * To import a file that was parsed: makes the snapshot from its tensors, in any layout and type.
 * All else in it is zero, the positions too. RECURD_NON_FINITE if it would hold an infinity or a
 * NaN.
 */
recurd_status state_file_make_snapshot(const struct state_file *file, const struct state_slot *slot,
                                       void *snapshot, struct error *error);

/* That of the layer which is furthest behind; 0 for a page. */
int64_t state_file_position(const struct state_file *file);

/* These return NULL if the file has no such thing. */
const struct safetensors_entry *state_file_tokens(const struct state_file *file);
const struct safetensors_entry *state_file_context(const struct state_file *file);
const struct safetensors_entry *state_file_pages(const struct state_file *file);
const struct safetensors_entry *state_file_draft(const struct state_file *file, size_t layer);

/* The name of the attachment that one of `file->tensors` is, or NULL if it is none. */
const char *state_file_attachment_name(const struct safetensors_entry *entry);

/* Checks the file of a state directory that holds a model. It ends with the XXH3-64 of the rest. */
recurd_status state_file_verify_model(const void *bytes, size_t size, struct error *error);

#endif

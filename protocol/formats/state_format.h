/* What the writer and the reader of state files must agree on. */
#ifndef PROTOCOL_FORMATS_STATE_FORMAT_H
#define PROTOCOL_FORMATS_STATE_FORMAT_H

#include "protocol/formats/state_file.h"

#define STATE_FORMAT "recurd-state"
#define STATE_PAGE_FORMAT "recurd-page"
#define STATE_TOKENS "token_ids"
#define STATE_CONTEXT "context"
#define STATE_PAGES "pages"
#define STATE_ATTACHMENT_PREFIX "attachments."
#define STATE_ATTACHMENT_PAGES "attachment_pages" /* the key in the metadata */
#define STATE_CHECKSUMS "checksums"               /* the key in the metadata */
#define STATE_METADATA "__metadata__"

/* Room for the name of any tensor but an attachment, and for a checksum. */
struct state_text {
    char text[40];
};

/* "layers.3.state" */
struct state_text state_format_name(size_t layer, const char *part);

enum state_part_kind {
    STATE_PART_STATE,
    STATE_PART_WINDOW,
    STATE_PART_SPARE,
    STATE_PART_COUNT
};

/* A piece of a layer's block, as the slot has it. */
struct state_part {
    struct state_text name;
    struct safetensors_entry
        entry; /* no name or data; offset in the snapshot; no bytes if absent */
};

struct state_part state_format_part(const struct state_slot *slot, size_t layer,
                                    enum state_part_kind kind, bool v_first);

/* Of a tensor's name, type, shape and `data`. */
struct state_text state_format_sum_tensor(const struct safetensors_entry *entry, const void *data);

/* The summer must be ended even if this fails. */
recurd_status state_summer_begin(struct state_summer *summer,
                                 const struct safetensors_entry *entries, size_t count,
                                 struct error *error);
void state_summer_end(struct state_summer *summer);

/* Uses up data until a tensor is complete, and returns that with its `sum`; or NULL if none is. */
const struct safetensors_entry *state_summer_next(struct state_summer *summer, const char **data,
                                                  size_t *bytes, struct state_text *sum);

/* Of all keys but the checksums, in any order, and of how many tensors there are. */
struct state_text state_format_sum_metadata(json_t *metadata, size_t tensor_count);

/* Elements of a layer's state, or of its window. */
struct state_elements {
    recurd_dtype dtype;
    void *data;
};

/*
 * Converts matrices that have this `shape` before, and transposes each if asked. RECURD_NON_FINITE
 * if the result holds an infinity or a NaN.
 */
recurd_status state_format_convert(struct state_elements from, struct state_elements to,
                                   const int64_t shape[3], bool transpose, struct error *error);

#endif

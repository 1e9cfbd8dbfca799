/*
 * What a checkpoint carries besides its state, as the wire describes it and as a state file holds
 * it: attachments, context, and the cut of its pages. Names, types, shapes and ranges that do not
 * fit together are RECURD_INVALID.
 */
#ifndef PROTOCOL_FORMATS_CARGO_H
#define PROTOCOL_FORMATS_CARGO_H

#include "protocol/base/limits.h"
#include "protocol/formats/safetensors.h"
#include "protocol/wire/command.h"

/*
 * Checks the specs, and that they add up to the `bytes` of the payload. `*entries` receives one
 * allocation, to free(), with an entry for each and its own copy of the names. Their data lies in
 * `payload`, unless that is NULL; their offsets are set either way.
 */
recurd_status cargo_read_specs(const struct wire_list *specs, const void *payload, size_t bytes,
                               struct safetensors_entry **entries, struct error *error);

/* The other way. The spec points into the entry. */
struct attachment_spec cargo_spec(const struct safetensors_entry *entry);

/* That token ids are whole int32_t, and, unless it is negative, as many as `position`. */
recurd_status cargo_check_tokens(struct wire_bytes tokens, int64_t position, struct error *error);

/* One range of a context. Its unused bytes are zero, so spans are compared and stored as bytes. */
struct context_span {
    int64_t start;
    int64_t end;
    int64_t value_bytes;
    uint8_t value[LIMIT_CONTEXT_BYTES];
};

struct context {
    const struct context_span *spans;
    size_t count;
};

/* What is left of a span that starts before `position`, if the tokens end there. */
static inline struct context_span context_span_cut(struct context_span span, int64_t position)
{
    span.end = span.end < position ? span.end : position;
    return span;
}

/* From a list of struct context_range. The caller frees the spans, even after a failure. */
recurd_status cargo_read_context(const struct wire_list *ranges, struct context *context,
                                 struct error *error);

/* The other way. The range points into the span. */
struct context_range cargo_range(const struct context_span *span);

/* That `tokens` tokens can be cut into such pages. A paging that is all zero means no pages. */
recurd_status paging_check(const struct paging *paging, size_t tokens, struct error *error);
bool paging_equal(const struct paging *a, const struct paging *b);
size_t paging_count(const struct paging *paging, size_t tokens);

/* How many of the `tokens` lie before page number `page`, which may be one past the last. */
size_t paging_start(const struct paging *paging, size_t tokens, size_t page);

/* The bytes of `count` pages, from page number `first` on. */
size_t paging_bytes(const struct paging *paging, size_t tokens, size_t first, size_t count);

#endif

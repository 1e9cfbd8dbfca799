#include "protocol/formats/cargo.h"

#include "protocol/base/size.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define MOST_PAGE_BYTES (INT64_C(1) << 40)

static recurd_status read_spec(const struct attachment_spec *specs, size_t index,
                               struct safetensors_entry *entry, struct error *error)
{
    const struct attachment_spec *spec = &specs[index];
    if (spec->name[0] == '\0' || strlen(spec->name) > LIMIT_NAME_BYTES)
        return error_set(error, RECURD_INVALID, "its name must have 1 to %d bytes",
                         LIMIT_NAME_BYTES);
    for (size_t other = 0; other < index; other++)
        if (strcmp(specs[other].name, spec->name) == 0)
            return error_set(error, RECURD_INVALID, "it is given twice");
    if (spec->shape.count > SAFETENSORS_MAX_RANK)
        return error_set(error, RECURD_INVALID, "it has %zu axes, but at most %d are possible",
                         spec->shape.count, SAFETENSORS_MAX_RANK);
    entry->rank = (int32_t)spec->shape.count;
    for (int32_t axis = 0; axis < entry->rank; axis++)
        entry->shape[axis] = ((const int64_t *)spec->shape.items)[axis];
    return safetensors_measure(entry, error);
}

static recurd_status read_all(const struct wire_list *list, const char *payload, size_t bytes,
                              struct safetensors_entry *entries, struct error *error)
{
    const struct attachment_spec *specs = list->items;
    char *text = (char *)(entries + list->count);
    size_t end = 0;
    for (size_t i = 0; i < list->count; i++) {
        char *type = stpcpy(text, specs[i].name) + 1;
        entries[i] = (struct safetensors_entry){
            .name = text, .type = type, .data = payload ? payload + end : NULL, .offset = end};
        text = stpcpy(type, specs[i].dtype) + 1;
        if (read_spec(specs, i, &entries[i], error))
            return error_wrap(error, "attachment \"%.64s\"", specs[i].name);
        if (entries[i].bytes > bytes - end)
            return error_set(error, RECURD_INVALID,
                             "attachment \"%.64s\" ends past the payload's %zu bytes",
                             specs[i].name, bytes);
        end += entries[i].bytes;
    }
    if (end != bytes)
        return error_set(error, RECURD_INVALID,
                         "the attachments take %zu bytes, but the payload has %zu", end, bytes);
    return RECURD_OK;
}

recurd_status cargo_read_specs(const struct wire_list *specs, const void *payload, size_t bytes,
                               struct safetensors_entry **entries, struct error *error)
{
    const struct attachment_spec *items = specs->items;
    *entries = NULL;
    if (specs->count > LIMIT_ATTACHMENTS)
        return error_set(error, RECURD_TOO_LARGE, "%zu attachments are more than the limit of %d",
                         specs->count, LIMIT_ATTACHMENTS);
    size_t room = specs->count * sizeof **entries + 1;
    for (size_t i = 0; i < specs->count; i++)
        room += strlen(items[i].name) + strlen(items[i].dtype) + 2;
    struct safetensors_entry *read = malloc(room);
    if (!read)
        return error_set(error, RECURD_NO_MEMORY, "no memory for the list of attachments");
    if (read_all(specs, payload, bytes, read, error)) {
        free(read);
        return error->status;
    }
    *entries = read;
    return RECURD_OK;
}

struct attachment_spec cargo_spec(const struct safetensors_entry *entry)
{
    return (struct attachment_spec){entry->name, entry->type, {entry->shape, (size_t)entry->rank}};
}

recurd_status cargo_check_tokens(struct wire_bytes tokens, int64_t position, struct error *error)
{
    const size_t count = tokens.length / sizeof(int32_t);
    if (tokens.length % sizeof(int32_t) != 0)
        return error_set(error, RECURD_INVALID, "token ids take 4 bytes each, but tokens has %zu",
                         tokens.length);
    if (count > 0 && position >= 0 && count != (size_t)position)
        return error_set(error, RECURD_INVALID,
                         "there are %zu token ids, but the checkpoint is at position %" PRId64
                         "; give all that led to it",
                         count, position);
    return RECURD_OK;
}

static recurd_status read_range(const struct context_range *range, struct context_span *span,
                                struct error *error)
{
    if (range->value.length == 0 || range->value.length > LIMIT_CONTEXT_BYTES)
        return error_set(error, RECURD_INVALID, "its value has %zu bytes, but must have 1 to %d",
                         range->value.length, LIMIT_CONTEXT_BYTES);
    if (range->end != 0 && range->end <= range->start)
        return error_set(error, RECURD_INVALID, "it starts at %" PRId64 ", but ends at %" PRId64,
                         range->start, range->end);
    *span = (struct context_span){range->start, range->end ? range->end : INT64_MAX,
                                  (int64_t)range->value.length};
    memcpy(span->value, range->value.data, range->value.length);
    return RECURD_OK;
}

recurd_status cargo_read_context(const struct wire_list *ranges, struct context *context,
                                 struct error *error)
{
    *context = (struct context){0};
    if (ranges->count > LIMIT_CONTEXT_RANGES)
        return error_set(error, RECURD_TOO_LARGE, "the context has %zu ranges, but the limit is %d",
                         ranges->count, LIMIT_CONTEXT_RANGES);
    struct context_span *spans = calloc(ranges->count + 1, sizeof *spans);
    if (!spans)
        return error_set(error, RECURD_NO_MEMORY, "no memory for the context");
    *context = (struct context){spans, ranges->count};
    for (size_t i = 0; i < ranges->count; i++)
        if (read_range((const struct context_range *)ranges->items + i, &spans[i], error))
            return error_wrap(error, "range %zu of the context", i);
    return RECURD_OK;
}

struct context_range cargo_range(const struct context_span *span)
{
    return (struct context_range){span->start, span->end, {span->value, (size_t)span->value_bytes}};
}

recurd_status paging_check(const struct paging *paging, size_t tokens, struct error *error)
{
    if (paging->page_tokens == 0 && paging->token_bytes == 0 && !paging->layout)
        return RECURD_OK;
    if (paging->page_tokens <= 0 || paging->token_bytes <= 0 ||
        paging->token_bytes > MOST_PAGE_BYTES / paging->page_tokens)
        return error_set(error, RECURD_INVALID,
                         "a page cannot have %d tokens of %" PRId64 " bytes each",
                         paging->page_tokens, paging->token_bytes);
    if (paging_count(paging, tokens) > LIMIT_PAGES)
        return error_set(error, RECURD_TOO_LARGE,
                         "%zu tokens make %zu pages, but the limit is %d; use larger pages", tokens,
                         paging_count(paging, tokens), LIMIT_PAGES);
    return RECURD_OK;
}

bool paging_equal(const struct paging *a, const struct paging *b)
{
    return a->page_tokens == b->page_tokens && a->token_bytes == b->token_bytes &&
           strcmp(a->layout ? a->layout : "", b->layout ? b->layout : "") == 0;
}

size_t paging_count(const struct paging *paging, size_t tokens)
{
    const size_t page_tokens = (size_t)paging->page_tokens;
    return page_tokens == 0 ? 0 : (tokens + page_tokens - 1) / page_tokens;
}

size_t paging_start(const struct paging *paging, size_t tokens, size_t page)
{
    return size_min(page * (size_t)paging->page_tokens, tokens);
}

size_t paging_bytes(const struct paging *paging, size_t tokens, size_t first, size_t count)
{
    return (paging_start(paging, tokens, first + count) - paging_start(paging, tokens, first)) *
           (size_t)paging->token_bytes;
}

#include "protocol/formats/cargo.h"

#include "protocol/base/limits.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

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

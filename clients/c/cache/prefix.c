#include "clients/c/cache/prefix.h"

#include "protocol/base/limits.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "token ids are sent as they lie");

/* Adds to `bytes` what a copy of the context takes. */
static recurd_status measure_context(const recurd_prefix *given, size_t *bytes, struct error *error)
{
    if (!given->context && given->context_count > 0)
        return error_set(error, RECURD_INVALID, "context is NULL, but context_count is not 0");
    if (given->context_count > LIMIT_CONTEXT_RANGES)
        return error_set(error, RECURD_TOO_LARGE,
                         "the context has %zu ranges, which is more than the limit of %d",
                         given->context_count, LIMIT_CONTEXT_RANGES);
    for (size_t i = 0; i < given->context_count; i++) {
        const recurd_context *range = &given->context[i];
        if (range->start < 0 || (range->end != 0 && range->end <= range->start))
            return error_set(error, RECURD_INVALID,
                             "context %zu runs from token %" PRId64 " to %" PRId64
                             ", which is no range",
                             i, range->start, range->end);
        if (!range->value || range->bytes == 0 || range->bytes > LIMIT_CONTEXT_BYTES)
            return error_set(error, RECURD_INVALID,
                             "context %zu has a value of %zu bytes, but must have 1 to %d; hash it",
                             i, range->value ? range->bytes : 0, LIMIT_CONTEXT_BYTES);
        *bytes += sizeof(struct context_range) + range->bytes;
    }
    return RECURD_OK;
}

static struct wire_bytes append(char **next, const void *data, size_t bytes)
{
    const struct wire_bytes copy = {*next, bytes};
    if (bytes > 0)
        *next = mempcpy(*next, data, bytes);
    return copy;
}

recurd_status prefix_read(const recurd_prefix *given, struct prefix *prefix, struct error *error)
{
    recurd_prefix own;
    *prefix = (struct prefix){0};
    if (sized_read(&own, sizeof own, given, "recurd_prefix", error))
        return error->status;
    if (!own.tokens && own.token_count > 0)
        return error_set(error, RECURD_INVALID, "tokens is NULL, but token_count is not 0");
    if (own.token_count > UINT32_MAX / sizeof *own.tokens)
        return error_set(error, RECURD_TOO_LARGE, "%zu token ids are too many", own.token_count);
    const size_t token_bytes = own.token_count * sizeof *own.tokens;
    const size_t salt_bytes = own.salt ? strlen(own.salt) + 1 : 0;
    size_t bytes = token_bytes + salt_bytes;
    if (measure_context(&own, &bytes, error))
        return error->status;

    struct context_range *ranges = malloc(bytes + 1);
    if (!ranges)
        return error_set(error, RECURD_NO_MEMORY, "no memory for %zu token ids", own.token_count);
    char *next = (char *)(ranges + own.context_count);
    prefix->memory = ranges;
    prefix->context = (struct wire_list){ranges, own.context_count};
    prefix->tokens = append(&next, own.tokens, token_bytes);
    if (own.salt)
        prefix->salt = append(&next, own.salt, salt_bytes).data;
    for (size_t i = 0; i < own.context_count; i++) {
        const recurd_context *range = &own.context[i];
        ranges[i] = (struct context_range){range->start, range->end,
                                           append(&next, range->value, range->bytes)};
    }
    return RECURD_OK;
}

void prefix_free(const struct prefix *prefix)
{
    free(prefix->memory);
}

/*
 * A copy of a caller's tokens, salt and context, as requests carry them. What cannot be sent is
 * refused here; the daemon checks the rest. No lock is needed.
 */
#ifndef CLIENTS_C_CACHE_PREFIX_H
#define CLIENTS_C_CACHE_PREFIX_H

#include "clients/c/client.h"

struct prefix {
    struct wire_bytes tokens;
    const char *salt;         /* may be NULL */
    struct wire_list context; /* of struct context_range */
    void *memory;             /* holds all three */
};

/* After a failure there is nothing to free. */
recurd_status prefix_read(const recurd_prefix *given, struct prefix *prefix, struct error *error);
void prefix_free(const struct prefix *prefix);

static inline int64_t prefix_length(const struct prefix *prefix)
{
    return (int64_t)(prefix->tokens.length / sizeof(int32_t));
}

#endif

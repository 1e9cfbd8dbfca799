/* Sizes in bytes, as people write them. Text that is no size is RECURD_INVALID, with examples. */
#ifndef PROTOCOL_BASE_SIZE_H
#define PROTOCOL_BASE_SIZE_H

#include "protocol/base/error.h"

#include <stddef.h>

/*
 * Takes "4096", "512M", "1.5 gb", "8Gi" and "8GiB". Every unit is a power of 1,024. "80%" is that
 * share of `whole`, and is refused if `whole` is 0.
 */
recurd_status size_parse(const char *text, size_t whole, size_t *bytes, struct error *error);

struct size_text {
    char text[24];
};

/* "512 B", "64 MiB", "1.5 GiB" */
struct size_text size_text(size_t bytes);

static inline size_t size_round_up(size_t size, size_t multiple)
{
    return (size + multiple - 1) / multiple * multiple;
}

static inline size_t size_min(size_t a, size_t b)
{
    return a < b ? a : b;
}

#endif

/*
 * Hands out parts of one range of offsets, lowest first, so that the range fills from its start.
 * Taking fails if no single gap is large enough.
 */
#ifndef CACHE_MEMORY_EXTENTS_H
#define CACHE_MEMORY_EXTENTS_H

#include "protocol/base/error.h"

#include <stdbool.h>
#include <stddef.h>

struct extent {
    size_t offset;
    size_t bytes;
};

struct extents {
    struct extent *gaps; /* in order; no two touch */
    size_t gap_count;
    size_t free_bytes;
};

/* At most `most_taken` extents may be out at once; giving one back then cannot fail. */
recurd_status extents_init(struct extents *extents, struct extent range, size_t most_taken,
                           struct error *error);
void extents_destroy(struct extents *extents);

bool extents_take(struct extents *extents, size_t bytes, struct extent *taken);
void extents_give_back(struct extents *extents, struct extent extent);

#endif

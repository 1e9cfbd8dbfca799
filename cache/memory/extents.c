#include "cache/memory/extents.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

recurd_status extents_init(struct extents *extents, struct extent range, size_t most_taken,
                           struct error *error)
{
    struct extent *gaps = calloc(most_taken + 1, sizeof *gaps);
    if (!gaps)
        return error_set(error, RECURD_NO_MEMORY, "no memory to keep track of the pool");
    gaps[0] = range;
    *extents = (struct extents){gaps, 1, range.bytes};
    return RECURD_OK;
}

void extents_destroy(struct extents *extents)
{
    free(extents->gaps);
}

static void remove_gap(struct extents *extents, size_t index)
{
    extents->gap_count--;
    memmove(&extents->gaps[index], &extents->gaps[index + 1],
            (extents->gap_count - index) * sizeof *extents->gaps);
}

bool extents_take(struct extents *extents, size_t bytes, struct extent *taken)
{
    assert(bytes > 0);
    for (size_t i = 0; i < extents->gap_count; i++) {
        struct extent *gap = &extents->gaps[i];
        if (gap->bytes < bytes)
            continue;
        *taken = (struct extent){gap->offset, bytes};
        *gap = (struct extent){gap->offset + bytes, gap->bytes - bytes};
        if (gap->bytes == 0)
            remove_gap(extents, i);
        extents->free_bytes -= bytes;
        return true;
    }
    return false;
}

static size_t end_of(struct extent extent)
{
    return extent.offset + extent.bytes;
}

void extents_give_back(struct extents *extents, struct extent extent)
{
    struct extent *gaps = extents->gaps;
    size_t next = 0;
    while (next < extents->gap_count && gaps[next].offset < extent.offset)
        next++;
    assert(next == 0 || end_of(gaps[next - 1]) <= extent.offset);
    assert(next == extents->gap_count || end_of(extent) <= gaps[next].offset);
    extents->free_bytes += extent.bytes;

    if (next < extents->gap_count && end_of(extent) == gaps[next].offset) {
        extent.bytes += gaps[next].bytes;
        remove_gap(extents, next);
    }
    if (next > 0 && end_of(gaps[next - 1]) == extent.offset) {
        gaps[next - 1].bytes += extent.bytes;
        return;
    }
    memmove(&gaps[next + 1], &gaps[next], (extents->gap_count - next) * sizeof *gaps);
    gaps[next] = extent;
    extents->gap_count++;
}

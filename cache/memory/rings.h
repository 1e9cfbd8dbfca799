/*
 * Deferred writes. On the device a state is followed by its layers' rings, and is whole only with
 * them. That holds for a slot, and for a snapshot without attachments, which may become one.
 *
 * A copy that has rings too takes them along. Any other is folded on its way, a layer at a time, in
 * a room that each thread has for that. The original is thus only read: a snapshot may have other
 * readers, and a leased slot is its holder's.
 * A copy or a fold that the device refuses fails the I/O request.
 */
#ifndef CACHE_MEMORY_RINGS_H
#define CACHE_MEMORY_RINGS_H

#include "cache/objects/core.h"

struct span {
    void *to;
    const void *from; /* NULL for zeros */
    size_t bytes;
};

/* The two ends of one copy. Each is NULL unless it lies on the device with rings. */
struct rings {
    const struct cache *cache;
    int32_t worker;
    const struct model *model;
    const char *from;
    char *to;
};

/* Before anyone else sees the model. A layer that does not fit a folding room gets no ring. */
void rings_lay_out(const struct cache *cache, struct model *model);

/* The rest runs on the copy's thread. This gives the copy the original's rings, or empty ones. */
recurd_status rings_furnish(const struct rings *rings, struct error *error);

/*
 * Shortens a span to what can be copied in one piece. If that has to be folded, it queues the fold,
 * and points the span at the result, which lasts until the next call.
 */
recurd_status rings_fold_first(const struct rings *rings, struct span *span, struct error *error);

#endif

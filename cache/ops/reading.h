/* Copies a snapshot out of the cache, for other operations. cache.h has the reads of callers. */
#ifndef CACHE_OPS_READING_H
#define CACHE_OPS_READING_H

#include "cache/engine/cache_op.h"

/* A step: the slot and the attachments of `op->snapshot`, if there is one, become the result's
 * data. */
recurd_status reading_copy_snapshot(struct cache_op *op);

#endif

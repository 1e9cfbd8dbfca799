/*
 * A sweep gives the state directory's files the names that their records want, on the disk's
 * thread. A file is synced before it gets a name that outlasts a restart. One sweep runs at a time,
 * and operations that are ready together share it. A file that fails stays stale for the next
 * sweep, and does not hold up the others; the operation then fails with RECURD_STORAGE.
 */
#ifndef CACHE_ENGINE_SWEEP_H
#define CACHE_ENGINE_SWEEP_H

#include "cache/engine/cache_op.h"

/* Steps. After a durable sweep, each name also stays as it is through a power cut. */
recurd_status sweep_names(struct cache_op *op);
recurd_status sweep_durably(struct cache_op *op);

/* A durable sweep, if an abandoned history still has files that a power cut could bring back. */
recurd_status sweep_pending_deletes(struct cache_op *op);

#endif

/*
 * Works out the room that a checkpoint, a save or a fork will take, and reserves all of it. If that
 * cannot be done, the step fails with RECURD_FULL before anything has been evicted.
 */
#ifndef CACHE_OPS_PLAN_H
#define CACHE_OPS_PLAN_H

#include "cache/engine/cache_op.h"

/* A step, for `op->successor`; or, if there is none, for `op->checkpoint`. */
recurd_status plan_room(struct cache_op *op);

/* A sound full file of the snapshot whose header describes the checkpoint; or NULL. */
struct disk_file *plan_find_file(const struct checkpoint *checkpoint);

#endif

/*
 * Works out the room that a checkpoint, a save or a fork will take, and reserves all of it. If that
 * cannot be done, the step fails with RECURD_FULL before anything has been evicted.
 */
#ifndef CACHE_OPS_PLAN_H
#define CACHE_OPS_PLAN_H

#include "cache/engine/cache_op.h"

/* A step. `op->checkpoint` is the one to start from, or NULL if a leased slot is to be copied. */
recurd_status plan_room(struct cache_op *op);

/* Whether the args give other cargo than `op->checkpoint` has, or share it. */
bool plan_changes_cargo(const struct cache_op *op);

/* Whether that leaves its attachments and pages, and so its snapshot, as they are. */
bool plan_keeps_snapshot(const struct cache_op *op);

/* What the operation's checkpoint will have in the end. The page may be NULL. */
const struct attachments *plan_attachments(const struct cache_op *op);
struct snapshot *plan_last_page(const struct cache_op *op);
const struct paging *plan_paging(const struct cache_op *op);

/* A sound full file of the snapshot whose header describes the checkpoint; or NULL. */
struct disk_file *plan_find_file(const struct checkpoint *checkpoint);

#endif

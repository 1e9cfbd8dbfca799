/*
 * Keeps a model's files on the disk, since no save can be read back without one. They are written
 * when the model is defined, and again by any save that finds them missing.
 */
#ifndef CACHE_OPS_MODEL_FILES_H
#define CACHE_OPS_MODEL_FILES_H

#include "cache/engine/cache_op.h"

/* A step: forgets the files of `op->model` and `op->checkpoint` that someone else has removed. */
recurd_status model_files_check(struct cache_op *op);

/* A step: writes the files that `op->model` lacks, as scratch. */
recurd_status model_files_write(struct cache_op *op);

/* Has the next sweep give them their names. */
void model_files_name(struct cache *cache, struct model *model);

#endif

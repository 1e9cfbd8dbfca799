/*
 * Making a checkpoint durable: write it as scratch, sync it, rename it, and sync the state
 * directory. Saves that are ready together share the last sync. The sequence goes on meanwhile.
 */
#ifndef CACHE_OPS_SAVING_H
#define CACHE_OPS_SAVING_H

#include "cache/engine/cache_op.h"

/* Checkpoints a sequence, and saves that unless `role` is FILE_SCRATCH. */
recurd_status saving_start(struct cache *cache, struct sequence *sequence, enum file_role role,
                           const struct cache_args *args, struct error *error);

/* Saves a listed checkpoint, which no other operation is saving. */
recurd_status saving_start_checkpoint(struct cache *cache, struct checkpoint *checkpoint,
                                      enum file_role role, const struct cache_args *args,
                                      struct error *error);

#endif

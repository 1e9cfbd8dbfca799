/*
 * Makes a checkpoint durable: write it as scratch, sync it, rename it, and sync the directory.
 * Its pages are written and synced first, unless they have files. Saves that are ready together
 * share the last sync, and the sequence goes on meanwhile.
 *
 * A save that a caller asked for is always a full file. Any other is a link, if its snapshot has a
 * file already. After a failure the new file is scratch again, and earlier saves stand.
 */
#ifndef CACHE_OPS_SAVING_H
#define CACHE_OPS_SAVING_H

#include "cache/engine/cache_op.h"

/*
 * Saves the sequence as it is in its turn, whole or not; a leased one at its last checkpoint. A
 * poisoned or lost one is left as it was saved. Drafts are included only during a stop.
 */
recurd_status saving_start_automatic(struct cache *cache, struct sequence *sequence,
                                     const struct cache_args *args, struct error *error);

/* Saves a listed checkpoint, which no other operation is saving. */
recurd_status saving_start_checkpoint(struct cache *cache, struct checkpoint *checkpoint,
                                      enum file_role role, const struct cache_args *args,
                                      struct error *error);

/* Writes a full file of the checkpoint, which the result hands over. */
recurd_status saving_start_copy(struct cache *cache, struct checkpoint *checkpoint,
                                const struct cache_args *args, struct error *error);

/* Writes the sequence as it is to a FILE_OVERTAKEN file, and names that in the log. */
recurd_status saving_set_aside(struct cache *cache, struct sequence *sequence,
                               const struct cache_args *args, struct error *error);

#endif

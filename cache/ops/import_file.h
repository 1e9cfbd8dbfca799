/*
 * Takes in a state file that another daemon wrote. Whoever brings it writes it as scratch, under
 * the name of a record that was reserved here. Loop thread only.
 */
#ifndef CACHE_OPS_IMPORT_FILE_H
#define CACHE_OPS_IMPORT_FILE_H

#include "cache/ops/ops.h"

/* Fails if there would be no room for the sequence. The record is the caller's to discard. */
recurd_status import_file_reserve(struct cache *cache, struct model *model, bool is_sequence,
                                  struct disk_file **disk_file, struct error *error);

/*
 * An operation that takes the record. The file is checked, and becomes the new sequence `id`, or a
 * prefix if that is NULL. It is then saved, but `done` does not wait for that.
 */
recurd_status cache_import_file(struct cache *cache, struct model *model, const char *id,
                                struct disk_file *disk_file, const struct cache_args *args,
                                struct error *error);

#endif

/*
 * Takes in a state file that came from the store. The file is checked in full, and becomes a new
 * sequence or a prefix. It is then saved under its own name, but `done` does not wait for that.
 * After any failure the file is removed, and the sequence too.
 */
#ifndef CACHE_OPS_IMPORT_FILE_H
#define CACHE_OPS_IMPORT_FILE_H

#include "cache/cache.h"

/* `id` is NULL for a prefix. Unless it refuses, the operation takes over the scratch `file`. */
recurd_status import_file_start(struct cache *cache, struct model *model, const char *id,
                                struct disk_file *file, const struct cache_args *args,
                                struct error *error);

#endif

/*
 * A model's files, either of which brings it back after a restart:
 *
 *   "recurd model 1\n" | its tenant | "\n" | the request that defined it | XXH3-64 of all that
 *
 * A file that fails its checksum is RECURD_DAMAGED, and one of a later version RECURD_UNSUPPORTED.
 */
#ifndef CACHE_DISK_MODEL_FILE_H
#define CACHE_DISK_MODEL_FILE_H

#include "cache/objects/core.h"

size_t model_file_bytes(const struct model *model);

/* On the disk's thread: writes one of them as scratch, synced. */
recurd_status model_file_write(const struct cache *cache, const struct model *model,
                               uint64_t number, struct error *error);

/* Where its next file is noted; NULL if it has them all. */
struct disk_file **model_file_vacancy(struct model *model);

/* From the bytes of such a file, which are changed. What is wrong with them is RECURD_DAMAGED. */
recurd_status model_file_parse(char *bytes, size_t length, struct model **model,
                               struct error *error);

#endif

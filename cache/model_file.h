/*
 * A model's file, which brings it back after a restart:
 *
 *   "recurd model 1\n" | its tenant | "\n" | the request that defined it | XXH3-64 of all that
 */
#ifndef CACHE_MODEL_FILE_H
#define CACHE_MODEL_FILE_H

#include "cache/errand.h"

/* A step: writes the file of `errand->model`, as scratch, unless it has one. */
recurd_status model_file_write(struct errand *errand);

/* Has the next sweep give that file its name. */
void model_file_name(struct cache *cache, struct model *model);

/* From the bytes of such a file, which are changed. What is wrong with them is RECURD_DAMAGED. */
recurd_status model_file_parse(char *bytes, size_t length, struct model **model,
                               struct error *error);

#endif

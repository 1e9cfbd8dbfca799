/* What ops/epochs.c offers within the cache. Its other operations are in cache.h. */
#ifndef CACHE_OPS_EPOCHS_H
#define CACHE_OPS_EPOCHS_H

#include "cache/cache.h"

/* Rewinds a lost sequence to its last checkpoint. If that cannot be done, it stays lost. */
void epochs_fall_back(struct cache *cache, struct sequence *sequence);

#endif

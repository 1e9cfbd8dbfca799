/* What the cache does unasked: automatic saves, deleting what is idle, and sweeping the state
 * directory. */
#ifndef CACHE_ENGINE_MAINTENANCE_H
#define CACHE_ENGINE_MAINTENANCE_H

#include "cache/cache.h"

/* To be called a few times a second, and followed by cache_pump(). */
void maintenance_tick(struct cache *cache);

/* Its state has changed. */
void maintenance_note_write(struct cache *cache, struct sequence *sequence);

/* Work on a layer has ended, so this may be the moment at which it is whole. */
void maintenance_note_rest(struct cache *cache, struct sequence *sequence, int32_t layer);

/* It has been put at a checkpoint; or its state is on its way to the disk. */
void maintenance_note_reset(struct cache *cache, struct sequence *sequence);
void maintenance_note_save(struct sequence *sequence);

void maintenance_forget(struct sequence *sequence);

/* Starts a sweep if one is called for, and returns whether it did. */
bool maintenance_tidy(struct cache *cache);

#endif

/*
 * Makes, finds and ends models and sequences; cache.h declares the public part. Deleting a sequence
 * frees its id at once. The sequence itself goes with its last ticket or operation.
 */
#ifndef CACHE_OBJECTS_REGISTRY_H
#define CACHE_OBJECTS_REGISTRY_H

#include "cache/cache.h"

/* For a model that has no sequence. Its prefixes go too, and the next sweep removes their files. */
void registry_forget_model(struct cache *cache, struct model *model);

/* cache_create() for a sequence that exists already, in a file, and so cannot be refused. */
recurd_status registry_admit(struct cache *cache, struct model *model, const char *id,
                             struct sequence **sequence, struct error *error);

/* Frees a deleted sequence if nothing needs it any more. */
void registry_reap(struct cache *cache, struct sequence *sequence);

#endif

/*
 * Brings saves to the store. Each save makes its sequence owed, and a few uploads run in the
 * background, leaving threads for those that a caller waits for. An upload takes the sequence's
 * latest save when its turn comes, so saves that pile up behind a slow store become one.
 *
 * An upload that fails puts its sequence at the back of the line, so it holds up no other. One that
 * finds another owner is not tried again.
 */
#ifndef CACHE_REMOTE_UPLOAD_H
#define CACHE_REMOTE_UPLOAD_H

#include "cache/engine/cache_op.h"

/* Returns whether it started any. */
bool upload_start_owed(struct cache *cache);

/* Deadlines, the probe of a store that is in doubt, its sweep, and moving idle sequences out. */
void upload_tick(struct cache *cache);

/* Starts to delete an idle sequence, there and then here. Returns false if that must wait. */
bool upload_expire(struct cache *cache, struct sequence *sequence);

/* A step: uploads all that the store lacks. It fails once none has arrived for the time-out. */
recurd_status upload_drain(struct cache_op *op);

#endif

/*
 * Sends shared checkpoints to the store, for other daemons' look-ups. One that a caller has put is
 * written to the disk first. If no caller waits, it is left unpublished rather than queued without
 * a bound or tried again, since it can be computed anew.
 */
#ifndef CACHE_REMOTE_PUBLISH_H
#define CACHE_REMOTE_PUBLISH_H

#include "cache/remote/exchange.h"

/* A step: publishes the operation's checkpoint under its prompt, if it has a checkpoint. */
recurd_status publish_checkpoint(struct cache_op *op);

#endif

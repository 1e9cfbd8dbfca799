/*
 * Brings a state from the store into the cache. Its file comes first, with the list of its pages.
 * The pages that the cache lacks then get room on the disk, are downloaded as scratch files, and
 * are adopted one by one. Last the state is imported. After a failure all of it goes again.
 */
#ifndef CACHE_REMOTE_DOWNLOAD_H
#define CACHE_REMOTE_DOWNLOAD_H

#include "cache/remote/exchange.h"

/* Creates the state's file, and starts the call that fills it. */
recurd_status download_start(struct cache_op *op, struct thread_call call);

/* The step after that. The state is a prefix if the operation has a prompt, else a sequence. */
recurd_status download_finish(struct cache_op *op);

#endif

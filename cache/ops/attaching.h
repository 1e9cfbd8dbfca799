/*
 * Makes pages of the large attachments that an operation's args give, so that an unchanged one is
 * shared and not copied. Such a page's name is a random key and a hash of its bytes under that key.
 * An attachment takes over the key of its namesake in the sequence's earlier checkpoints, so pages
 * are shared along one history and its branches, and never with a stranger.
 *
 * The steps fail for lack of memory, or as residency_fill_page() does.
 */
#ifndef CACHE_OPS_ATTACHING_H
#define CACHE_OPS_ATTACHING_H

#include "cache/engine/cache_op.h"

/* A step. If the attachments are large enough, it names their pages in `op->args`. */
recurd_status attaching_name(struct cache_op *op);

/* Part of a step: copies the bytes at `data` into those of the state's pages that are new. */
recurd_status attaching_fill(struct cache_op *op, struct snapshot *state, const char *data);

#endif

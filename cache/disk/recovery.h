/*
 * Finds what an earlier run left in the state directory. Only headers, token ids and drafts are
 * read; a state is read, and checked, when it is first needed.
 */
#ifndef CACHE_DISK_RECOVERY_H
#define CACHE_DISK_RECOVERY_H

#include "cache/cache.h"

/*
 * For a new cache, before any operation; this waits for the disk. A damaged file is set aside. One
 * that cannot be read, or is of a later version, is a failure, since going on would bury what it
 * holds.
 */
recurd_status recovery_run(struct cache *cache, struct error *error);

#endif

/*
 * What a change of a head may leave behind: the objects of an upload that the head does not come to
 * name, and those that it ceases to name. Both are noted before the change, in the state directory,
 * and stay noted until they have been removed. So a delete finds them, also after a kill.
 *
 * Each entry has the form of a head's fields. A note that cannot be written stops no upload, and
 * its objects are then left for the sweep.
 */
#ifndef CACHE_REMOTE_PENDING_H
#define CACHE_REMOTE_PENDING_H

#include "cache/remote/store.h"

#include <jansson.h>

struct pending {
    LIST_ENTRY(pending) link;
    struct store *store;
    const char *key; /* of the head */
    json_t *entries; /* an array; NULL if there is no memory */
};

/* Waits until no other thread has that head's list open. It must be closed. */
void pending_open(struct store *store, const char *key, struct pending *pending);
void pending_close(struct pending *pending);

/* Adds those that are neither NULL nor there already, and syncs the note. */
void pending_add(struct pending *pending, json_t *former, json_t *upload);

/* Writes the note again after a change to the entries, or removes it if there is none left. */
void pending_save(const struct pending *pending);

/* Whether anything is noted for that head. It does not wait. */
bool pending_exists(const struct store *store, const char *key);

typedef recurd_status pending_visit_fn(struct store *store, const char *key, const void *context,
                                       struct error *error);

/* Calls `visit` with the key of each head that has a note. A failure ends that. */
recurd_status pending_list(struct store *store, pending_visit_fn *visit, const void *context,
                           struct error *error);

#endif

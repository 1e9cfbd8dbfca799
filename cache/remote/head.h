/*
 * A head is the JSON object that names a state, as `object` and `bytes`, and lists its `pages`. The
 * state lies in the head's folder. Pages and then the state are uploaded before the head names
 * them, and are removed after it has ceased to. What a failure leaves behind goes with the next
 * change of the head that succeeds, or with head_tidy().
 */
#ifndef CACHE_REMOTE_HEAD_H
#define CACHE_REMOTE_HEAD_H

#include "cache/remote/store.h"
#include "cache/remote/stored_json.h"

struct key {
    char text[S3_KEY_BYTES];
};

/* The key of another object in the head's folder. */
struct key head_neighbour(const struct stored_json *head, const char *name);

/*
 * Uploads the state, and points the head at it if that is still as it was read. It takes `fields`,
 * which are set too. After RECURD_OK or RECURD_CONFLICT, the head's fields are up to date.
 */
recurd_status head_replace(struct store *store, struct stored_json *head, json_t *fields,
                           const struct store_state *state, struct error *error);

/* RECURD_NOT_FOUND if the state has gone since the head was read. */
recurd_status head_download(struct store *store, const struct stored_json *head,
                            struct store_state *state, struct error *error);

/*
 * Deletes the head, if it still has the ETag `expected` or that is NULL, and then its objects.
 * If that fails half-way, head_tidy() does the rest.
 */
recurd_status head_delete(struct store *store, const struct stored_json *head, const char *expected,
                          struct error *error);

/*
 * Removes all that this directory has left of a head, and that it does not name now. Unless the
 * head is deleted or another daemon's, a write whose answer was lost could still arrive. A `wary`
 * call leaves what that write would name.
 */
recurd_status head_tidy(struct store *store, const char *key, bool wary, struct error *error);

#endif

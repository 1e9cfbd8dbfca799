/*
 * Pages in the bucket, which any number of heads share. A page's folder, pages/NAME/, has:
 *
 *   closed.LABEL  says that the copy of that label may be removed, and so gets no new user
 *   data.LABEL    a copy of the page's file, written once; there is seldom more than one
 *   ref.LABEL     a reference, which names the head that lists it
 *
 * An upload writes its reference, then lists the folder, and uses a copy that is not closed, or
 * else writes its own. Whoever finds a page without references closes its copies, lists again, and
 * removes them only if there is still no reference. Each side writes before it reads, so one of the
 * two sees the other, however long either takes. A listing meets the names in the order above, so
 * it cannot see a copy and miss the mark of its removal.
 *
 * A head's `pages` are entries [name, copy's label, reference's label, bytes]. A head takes over
 * entries from the one that it replaces, so a turn asks the store only about its new pages. A
 * reference that a head has dropped never comes back. One that no head came to list is removed by
 * its daemon (pending.h), or else by any sweep, once it is older than an upload can be.
 */
#ifndef CACHE_REMOTE_PAGES_H
#define CACHE_REMOTE_PAGES_H

#include "cache/remote/store.h"
#include "cache/remote/stored_json.h"

/* Entries that name each reference which pages_upload() may write, but no true copy or size. */
json_t *pages_plan(const struct stored_json *head, const char *label,
                   const struct store_state *state);

/* Fills the array `entries` for the head that is to replace `head`. `label` is new. */
recurd_status pages_upload(struct store *store, const struct stored_json *head, const char *label,
                           const struct store_state *state, json_t *entries, struct error *error);

/* Gives the state the pages of these entries, which may be NULL. */
recurd_status pages_read(const json_t *entries, struct store_state *state, struct error *error);

/* Removes the references that `kept` lacks, and the pages that this leaves unused. */
recurd_status pages_release(struct store *store, const json_t *entries, const json_t *kept,
                            struct error *error);

/* For an old reference: removes it, unless its head lists it. */
recurd_status pages_check_reference(struct store *store, const char *key, bool *is_live,
                                    struct error *error);

/* Removes the pages in the folders of these names that have no reference. */
recurd_status pages_collect(struct store *store, const struct s3_batch *names, struct error *error);

/* Whether a key in a page's folder is that of a reference. */
bool pages_is_reference(const char *key);

#endif

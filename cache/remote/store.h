/*
 * State files in a bucket that several daemons share. docs/reference/formats.md has its layout.
 *
 * A sequence and a published prefix each have a head (head.h), which names a state and its pages
 * (pages.h). A state counts only once a head names it, and a head changes only by conditional
 * writes. So a partial state is never read, and a daemon that has lost a sequence cannot undo the
 * new owner's saves. Each start of a daemon has a label of its own, and a sequence's owner is such
 * a label. The state directory remembers its labels, so a restarted daemon owns what it did, but a
 * copy of its directory owns nothing that was saved after the copy.
 *
 * `struct store_io` in cache/io.h says what each call does, and how it can fail.
 */
#ifndef CACHE_REMOTE_STORE_H
#define CACHE_REMOTE_STORE_H

#include "cache/io.h"
#include "cache/remote/notes.h"
#include "cache/remote/s3/s3.h"

#include <pthread.h>
#include <sys/queue.h>

enum {
    STORE_MOST_ROUNDS = 16 /* of reading and writing a head that others keep changing */
};

struct store {
    struct s3 *s3;
    int64_t abandoned_ms;
    int64_t expiry_ms;
    struct label name;
    struct notes notes;

    /* The pages and the heads that this daemon's threads are at, so that no two do the same. */
    pthread_mutex_t lock;
    pthread_cond_t changed;
    LIST_HEAD(, page_upload) page_uploads;
    LIST_HEAD(, pending) pendings;
};

/* Checks that the server honours conditional writes. Close the store after a failure too. */
recurd_status store_open(struct store *store, const struct store_config *config,
                         struct error *error);
void store_close(struct store *store);

recurd_status store_is_intact(struct store *store, bool *intact, struct error *error);

/* Cuts a file that was downloaded to its size, and syncs it. */
recurd_status store_sync_download(int file, int64_t bytes, struct error *error);

/* RECURD_BUSY, for a head that others have changed in every round. */
recurd_status store_contended(struct error *error);

/* sequences.c */
recurd_status store_look(struct store *store, const char *id, const struct store_model *model,
                         enum store_standing *standing, struct error *error);
recurd_status store_take(struct store *store, const char *id, const struct store_model *model,
                         struct store_state *state, struct error *error);
recurd_status store_save(struct store *store, const char *id, const struct store_model *model,
                         const struct store_state *state, struct error *error);
recurd_status store_remove(struct store *store, const char *id, bool is_here, struct error *error);

/* Whether the sequence has been in the store, or an upload may have left a part of it there. */
bool store_may_have(const struct store *store, const char *id);

/* prefixes.c */
recurd_status store_publish(struct store *store, const struct store_prefix *prefix,
                            const struct store_state *state, struct error *error);
recurd_status store_match(struct store *store, const struct store_prefix *prefix, size_t least,
                          struct store_match *match, struct error *error);
recurd_status store_fetch(struct store *store, const struct store_match *match,
                          struct store_state *state, struct error *error);

/* Whether a key under prefixes/ is a whole prefix of format 1. Others say whose they are. */
bool store_prefix_is_flat(const char *key);
bool store_prefix_matches(const char *key, const struct cache_filter *filter);

/* Removes an object under prefixes/, and counts it if it is a prefix. A head takes its state. */
recurd_status store_unpublish(struct store *store, const char *key, int64_t *removed,
                              struct error *error);

/* pages.c */
recurd_status store_fetch_pages(struct store *store, const struct store_state *state,
                                struct error *error);

/* erase.c */
recurd_status store_erase(struct store *store, const struct cache_filter *filter,
                          struct cache_erased *erased, struct error *error);

/* sweep.c */

/* head_tidy() on each head that has a note; warily, unless it is a prefix that `filter` erases. */
recurd_status store_tidy_heads(struct store *store, const struct cache_filter *filter,
                               struct error *error);
recurd_status store_sweep(struct store *store, int64_t *removed, struct error *error);

#endif

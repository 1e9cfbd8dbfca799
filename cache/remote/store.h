/*
 * State files in a bucket that several daemons share. Under its prefix:
 *
 *   recurd.json                            the layout's version, and a name for this store
 *   sequences/HASH/head                    who owns the sequence, and which object is its state
 *   sequences/HASH/TIME-RANDOM.safetensors a state, written once
 *   prefixes/HASH/LENGTH-HASH.safetensors  a published checkpoint
 *
 * A state counts only once a head names it, and a head changes only by conditional writes. So a
 * partial state is never read, and a daemon that has lost a sequence cannot undo the new owner's
 * saves. Each start of a daemon has a label of its own, and a head's owner is such a label. The
 * state directory remembers its labels, so a restarted daemon owns what it did, but a copy of its
 * directory owns nothing that was saved after the copy.
 *
 * `struct store_io` in cache/io.h says what each call does, and how it can fail.
 */
#ifndef CACHE_REMOTE_STORE_H
#define CACHE_REMOTE_STORE_H

#include "cache/io.h"
#include "cache/remote/notes.h"
#include "cache/remote/s3/s3.h"

enum {
    STORE_MOST_ROUNDS = 16 /* of reading and writing a head that others keep changing */
};

struct store {
    struct s3 *s3;
    int64_t abandoned_ms;
    struct label name;
    struct notes notes;
};

/* Checks that the server honours conditional writes. Close the store after a failure too. */
recurd_status store_open(struct store *store, const struct store_config *config,
                         struct error *error);
void store_close(struct store *store);

recurd_status store_is_intact(struct store *store, bool *intact, struct error *error);
recurd_status store_fetch(struct store *store, const char *key, int64_t bytes, int file,
                          struct error *error);

/* sequences.c */
recurd_status store_look(struct store *store, const char *id, const struct store_model *model,
                         enum store_standing *standing, struct error *error);
recurd_status store_take(struct store *store, const char *id, const struct store_model *model,
                         int file, struct error *error);
recurd_status store_save(struct store *store, const char *id, const struct store_model *model,
                         int file, struct error *error);
recurd_status store_remove(struct store *store, const char *id, bool is_here, struct error *error);

/* prefixes.c */
recurd_status store_publish(struct store *store, const struct store_prefix *prefix, int file,
                            struct error *error);
recurd_status store_match(struct store *store, const struct store_prefix *prefix,
                          struct store_match *match, struct error *error);

/* erase.c */
recurd_status store_erase(struct store *store, const struct cache_filter *filter,
                          struct cache_erased *erased, struct error *error);

/* sweep.c */
recurd_status store_sweep(struct store *store, int64_t *removed, struct error *error);

#endif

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
 * Calls block, as those of s3.h do. Only store_look() may overlap another call on the same id.
 */
#ifndef CACHE_REMOTE_STORE_H
#define CACHE_REMOTE_STORE_H

#include "cache/remote/notes.h"
#include "cache/remote/s3/s3.h"

struct store_config {
    const char *url;
    const char *endpoint; /* these two as for s3_address_parse() */
    const char *addressing;
    const char *state_dir;
    int64_t timeout_ms;
    int64_t abandoned_ms; /* an upload of this age will never be finished */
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

/* Whether the bucket still holds the store that was opened, rather than having been emptied. */
recurd_status store_is_intact(struct store *store, bool *intact, struct error *error);

/* Sequences */

struct store_model {
    const char *name;
    const char *revision;
};

enum store_standing {
    STORE_ABSENT,
    STORE_OURS,
    STORE_FOREIGN,
    STORE_DELETED /* this directory's copy was in the store, and someone else removed it */
};

/* RECURD_CONFLICT if the store has the id under another model or revision. `model` may be NULL. */
recurd_status store_look(struct store *store, const char *id, const struct store_model *model,
                         enum store_standing *standing, struct error *error);

/*
 * Becomes the owner, and writes the state to `file`, synced. Any older copy must be gone from this
 * directory first, since it would count as the owner's.
 */
recurd_status store_take(struct store *store, const char *id, const struct store_model *model,
                         int file, struct error *error);

/* Makes `file` the sequence's state. RECURD_CONFLICT if another daemon took or deleted it. */
recurd_status store_save(struct store *store, const char *id, const struct store_model *model,
                         int file, struct error *error);

/* Whether `file` is what this directory last saved or took. Sends nothing. */
bool store_has_file(const struct store *store, const char *id, int file);

/*
 * Removes the sequence's objects; RECURD_NOT_FOUND if there are none. For a sequence that has a
 * copy here (`is_here`), they are removed only if that copy is the owner's.
 */
recurd_status store_remove(struct store *store, const char *id, bool is_here, struct error *error);

/* Prefixes */

struct store_prefix {
    const char *tenant;
    struct store_model model;
    const char *salt;
    const void *tokens; /* little-endian int32_t */
    size_t token_count;
};

struct store_match {
    size_t token_count; /* 0 if nothing matches */
    int64_t bytes;
    char key[S3_KEY_BYTES];
};

recurd_status store_publish(struct store *store, const struct store_prefix *prefix, int file,
                            struct error *error);

/* The longest published prefix of these tokens, by hash. The file has the ids to compare. */
recurd_status store_match(struct store *store, const struct store_prefix *prefix,
                          struct store_match *match, struct error *error);

/* Writes an object to `file`, synced. */
recurd_status store_fetch(struct store *store, const char *key, int64_t bytes, int file,
                          struct error *error);

/* Cleaning */

/* Removes abandoned uploads, and states that no head names. A large store is visited in part. */
recurd_status store_sweep(struct store *store, int64_t *removed, struct error *error);

#endif

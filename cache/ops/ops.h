/*
 * What the cache does for callers and has to wait for: a turn, room, a copy or the disk.
 *
 * Each function here either refuses, and then nothing has changed, or starts an operation, which is
 * ordered after all that was accepted for the sequence before. cache_pump() later calls `done`,
 * once. What the order points to must last until then. Loop thread only.
 */
#ifndef CACHE_OPS_OPS_H
#define CACHE_OPS_OPS_H

#include "cache/cache.h"

/* Its pointers last until `done` returns. */
struct cache_result {
    const struct error *failure; /* NULL for success */
    struct sequence *sequence;   /* the one that was made or changed */
    int64_t position; /* for a new epoch it is also there after a failure: -1 if nothing moved */
    bool declared;
    enum tier tier; /* where the checkpoint that a look-up found lay */

    const struct checkpoint *checkpoint; /* that was made, saved or read; may be NULL */
    void *data;                          /* what was read, for `done` to keep and free() */
};

struct cache_args {
    void (*done)(void *context, const struct cache_result *result); /* may be NULL */
    void *context;

    struct wire_optional at;        /* a position other than the sequence's own */
    struct prompt *tokens;          /* may be NULL */
    struct attachments attachments; /* likewise none */
    const void *data;               /* their bytes; for an import, those of the slot come first */
    const int64_t *positions;       /* of an import */

    /* May be NULL, or return NULL. Else what is read goes there, and not to the outcome's data. */
    void *(*room)(void *context, size_t bytes);
};

/* Takes operations as far as they can go. Returns whether any got on. */
bool cache_pump(struct cache *cache);

static inline bool cache_is_idle(const struct cache *cache)
{
    return TAILQ_EMPTY(&cache->ops);
}

/* Models */

/* Gives the model a file, so that it returns after a restart. */
recurd_status cache_store_model(struct cache *cache, struct model *model,
                                const struct cache_args *args, struct error *error);
recurd_status cache_undefine(struct cache *cache, struct model *model,
                             const struct cache_args *args, struct error *error);

/* Tiers */

/* Whether cache_open() must come before a caller is told where an existing sequence stands. */
bool cache_needs_opening(const struct sequence *sequence);

/*
 * Checks the file of a sequence that was found on the disk, and falls back if that is damaged. One
 * that was just `created` gets a slot if one is free; after a failure, it is deleted. A failure
 * also halts the sequence.
 */
recurd_status cache_open(struct cache *cache, struct sequence *sequence, bool created,
                         const struct cache_args *args, struct error *error);

recurd_status cache_prefetch(struct cache *cache, struct sequence *sequence,
                             const struct cache_args *args, struct error *error);
recurd_status cache_pin(struct cache *cache, struct sequence *sequence, bool pinned,
                        const struct cache_args *args, struct error *error);
recurd_status cache_offload(struct cache *cache, struct sequence *sequence, enum tier tier,
                            const struct cache_args *args, struct error *error);

/* Deletes the sequence, and is done once its files are gone for good. */
recurd_status cache_remove(struct cache *cache, struct sequence *sequence,
                           const struct cache_args *args, struct error *error);

/*
 * Checkpoints. If the sequence's lease is held, the holder must leave the slot alone until `done`.
 * An `at` that lies ahead declares a checkpoint; any other names one.
 */

recurd_status cache_checkpoint(struct cache *cache, struct sequence *sequence,
                               const struct cache_args *args, struct error *error);
recurd_status cache_save(struct cache *cache, struct sequence *sequence,
                         const struct cache_args *args, struct error *error);

/* The branch comes from cache_create(), and is deleted after any failure. */
recurd_status cache_fork(struct cache *cache, struct sequence *sequence, struct sequence *branch,
                         const struct cache_args *args, struct error *error);

/* Reads the snapshot at `at`, or else the sequence as it is: its slot, and then any attachments. */
recurd_status cache_read_state(struct cache *cache, struct sequence *sequence,
                               const struct cache_args *args, struct error *error);

/* Finds the checkpoint at `at`, or else the latest, and reads its attachments if asked. */
recurd_status cache_read_cargo(struct cache *cache, struct sequence *sequence, bool attachments,
                               const struct cache_args *args, struct error *error);

/*
 * New epochs. The sequence has its new one when these return, and that counts as a change to each
 * layer. One that was just `created` for the purpose is deleted after any failure.
 */

/* To the latest checkpoint at or before `at`, or else to the start. */
recurd_status cache_rewind(struct cache *cache, struct sequence *sequence,
                           const struct cache_args *args, struct error *error);

/* To the longest checkpoint that `tokens` begins with, or else to the start. */
recurd_status cache_look_up(struct cache *cache, struct sequence *sequence, bool created,
                            const struct cache_args *args, struct error *error);

recurd_status cache_import(struct cache *cache, struct sequence *sequence, bool created,
                           const struct cache_args *args, struct error *error);

/* Rewinds a lost sequence to its last checkpoint. If that cannot be done, it stays lost. */
void cache_fall_back(struct cache *cache, struct sequence *sequence);

/* Stopping */

/* Saves every sequence, whole or not, and then checkpoints while there is room. Nothing may follow.
 */
recurd_status cache_stop(struct cache *cache, const struct cache_args *args, struct error *error);

#endif

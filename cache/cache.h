/*
 * The models and sequences that a daemon holds, and the tiers that they share. With io.h, this is
 * all that the server includes. It may read the structs that come with it, and changes them only
 * through functions. Everything runs on the loop's thread and never waits, unless it says so.
 *
 * A function that takes `struct cache_args` either refuses, and then nothing has changed, or starts
 * an operation. The operation runs after all that was accepted for the sequence before, and
 * cache_pump() later calls `done`, once. It can still end with RECURD_FULL, if its plan finds no
 * room in its turn; with RECURD_STORAGE or RECURD_DEVICE, if a disk or a copy fails; or with
 * RECURD_DAMAGED, if a file fails its checksums. What the args point to must last until `done`.
 */
#ifndef CACHE_CACHE_H
#define CACHE_CACHE_H

#include "cache/memory/buffer.h"
#include "cache/objects/hold.h"
#include "kernels/advance.h"

enum {
    CACHE_MAX_MODELS = 1024,
    CACHE_KEPT_REPLY_BYTES = 64 << 20,
    CACHE_PIECE_BYTES = 4 << 20,
    CACHE_PAGED_BYTES = 32 << 10,
    CACHE_TICK_MS = 50,
    CACHE_MOST_NEXT_PREFIXES = 32,
    CACHE_MAX_STATS = 64
};

/* Not yet: ask again after the next pump. It never comes with an error. */
#define CACHE_WAIT RECURD_BUSY

/* Its pointers last until `done` returns. */
struct cache_result {
    const struct error *failure; /* NULL for success */
    struct sequence *sequence;   /* the one that was made or changed */
    int64_t position; /* for a new epoch it is set after a failure too: -1 if nothing moved */
    bool declared;
    enum tier tier;      /* where the checkpoint that a look-up found lay */
    bool found_in_store; /* what was named has come from the store, or was removed there */

    struct checkpoint *checkpoint; /* that was made, saved or read; may be NULL */
    void *data;                    /* what was read, for `done` to keep and free() */
    struct disk_file *file;        /* within the cache: a copy for `done` to keep */
};

struct cache_args {
    void (*done)(void *context, const struct cache_result *result); /* may be NULL */
    void *context;

    struct wire_optional at;        /* a position other than the sequence's own */
    struct prompt *tokens;          /* may be NULL */
    bool share;                     /* the checkpoint may outlive its sequence; it needs tokens */
    struct attachments attachments; /* may be none */
    const void *data;               /* their bytes; for an import, those of the slot come first */
    struct hold *hold;              /* NULL, or an offer of `tokens`, whose pages have been put */
    const int64_t *positions;       /* of an import */

    /* May be NULL, or return NULL. Else what is read goes there, and not to the result's data. */
    void *(*room)(void *context, size_t bytes);
};

/* Life cycle */

/* The cache must be destroyed even if this fails. By then no thread may be working for it. */
recurd_status cache_init(struct cache *cache, struct device *device,
                         const struct cache_config *config, const struct cache_io *io,
                         struct error *error);
void cache_destroy(struct cache *cache);

/* Finds what an earlier run left in the state directory. It comes first, and waits for the disk. */
recurd_status cache_recover(struct cache *cache, struct error *error);

/* Takes operations as far as they can go. Returns whether any got on. */
bool cache_pump(struct cache *cache);

/* To be called every CACHE_TICK_MS, and followed by cache_pump(). */
void cache_tick(struct cache *cache);

static inline bool cache_is_idle(const struct cache *cache)
{
    return TAILQ_EMPTY(&cache->ops) && TAILQ_EMPTY(&cache->remote.ops);
}

/* Saves every sequence, then checkpoints while there is room, and then drains to the store. */
recurd_status cache_stop(struct cache *cache, const struct cache_args *args, struct error *error);

/* Says what a stop that ran out of time has left undone. */
recurd_status cache_explain_unfinished_stop(const struct cache *cache, struct error *error);

struct stat_entry {
    const char *name; /* static, like the help */
    const char *help;
    bool counts_up; /* since the start; the others are gauges */
    int64_t value;
};

/* Returns how many there are. */
size_t cache_stats(const struct cache *cache, struct stat_entry entries[CACHE_MAX_STATS]);

/* Gives budget that the pool has never used to a shared buffer; and takes it back. */
recurd_status cache_cede(struct cache *cache, size_t bytes, struct error *error);
void cache_regain(struct cache *cache, size_t bytes);

/* Models */

/* Takes `model`, and releases it unless its name is new. `*defined` is the one that counts. */
recurd_status cache_define(struct cache *cache, struct model *model, struct model **defined,
                           struct error *error);
recurd_status cache_find_model(const struct cache *cache, const char *tenant, const char *name,
                               struct model **model, struct error *error);

/* Gives the model its files, if there is a state directory, so that it returns after a restart. */
recurd_status cache_store_model(struct cache *cache, struct model *model,
                                const struct cache_args *args, struct error *error);
recurd_status cache_undefine(struct cache *cache, struct model *model,
                             const struct cache_args *args, struct error *error);

/* Where kernels find a layer's states, given the slots' indices. Any thread may call this. */
struct advance_states cache_states(const struct cache *cache, const struct model_layer *layer);

/* Sequences */

recurd_status cache_find(const struct cache *cache, const char *tenant, const char *id,
                         struct sequence **sequence, struct error *error);

/* The first sequence at or after `*cursor`, which moves past it; or NULL. A listing starts at 0. */
struct sequence *cache_next(const struct cache *cache, int64_t *cursor);

/* Promises room to a new id, whose state is all zero and lies nowhere yet. */
recurd_status cache_create(struct cache *cache, struct model *model, const char *id,
                           struct sequence **sequence, struct error *error);

/* Undoes cache_create(). A sequence that may have files needs cache_remove() instead. */
void cache_delete(struct cache *cache, struct sequence *sequence);

/* Erases the sequence but for its shared prefixes, and is done once its files are gone for good. */
recurd_status cache_remove(struct cache *cache, struct sequence *sequence,
                           const struct cache_args *args, struct error *error);

/*
 * A caller's deletion also erases the histories of that id which other daemons have overtaken. It
 * comes after cache_remove(), or alone if there is no such sequence; only then does it take `args`.
 * Returns false if there are none, or after a failure.
 */
bool cache_remove_overtaken(struct cache *cache, const char *tenant, const char *id,
                            const struct cache_args *args, struct error *error);

/* Whether cache_open() must come before a caller is told where an existing sequence stands. */
bool cache_needs_opening(const struct sequence *sequence);

/*
 * Checks the file of a sequence that was found on the disk, and falls back if that is damaged. A
 * sequence that was just `created` gets a slot if one is free, and is deleted after a failure.
 */
recurd_status cache_open(struct cache *cache, struct sequence *sequence, bool created,
                         const struct cache_args *args, struct error *error);

recurd_status cache_prefetch(struct cache *cache, struct sequence *sequence,
                             const struct cache_args *args, struct error *error);
recurd_status cache_pin(struct cache *cache, struct sequence *sequence, bool pinned,
                        const struct cache_args *args, struct error *error);
recurd_status cache_offload(struct cache *cache, struct sequence *sequence, enum tier tier,
                            const struct cache_args *args, struct error *error);

/* Work on a slot, which holds a ticket from sequence_take_ticket() */

/* Before the work is accepted: RECURD_FULL if pins and leases leave the sequence no slot. */
recurd_status cache_check_reach(const struct cache *cache, const struct sequence *sequence,
                                struct error *error);

/* The same for a pin or a lease, which a sequence needs room for even if it is resident. */
recurd_status cache_check_fixing(const struct cache *cache, const struct sequence *sequence,
                                 struct error *error);

/*
 * Once the ticket is served. RECURD_OK if the work may use the layer's part of the slot, until it
 * returns the ticket or notes an advance. After a failure it must end without touching the slot.
 */
recurd_status cache_ready_slot(struct cache *cache, struct sequence *sequence, int32_t layer,
                               struct error *error);

/* How many of a layer's next `tokens` come before the next declared checkpoint. */
int32_t cache_cut(const struct sequence *sequence, int32_t layer, int32_t tokens);

/* A layer in the slot has taken in tokens; or has been written, and is now at `position`. */
void cache_note_advance(struct cache *cache, struct sequence *sequence, int32_t layer,
                        int32_t tokens);
void cache_note_set(struct cache *cache, struct sequence *sequence, int32_t layer,
                    int64_t position);

/* Ends the turn of the ticket being served. The sequence may be gone afterwards. */
void cache_return_ticket(struct cache *cache, struct sequence *sequence, int32_t layer);

enum {
    EVERY_LAYER = -1
};

/* An operation whose work is the caller's own. The cache takes and returns its tickets. */
struct cache_task {
    struct sequence *sequence; /* NULL if the task needs no turn */
    int32_t layer;             /* or EVERY_LAYER */
    bool needs_slot;           /* the sequence is brought in first */
    struct receipt *awaited;   /* NULL, or the task waits until this has been answered */
    io_work_fn *work;          /* NULL, or runs on IO_THREAD_SLOT with the args' context */
    bool halted;               /* for `done`: the slot could not be had, so `work` did not run */
};

/* `work` and `done` both run in the task's turn, and `done` may free the task. */
recurd_status cache_start_task(struct cache *cache, struct cache_task *task,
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
 * layer. A sequence that was just `created` for the purpose is deleted after any failure.
 */

/* To the latest checkpoint at or before `at`, or else to the start. */
recurd_status cache_rewind(struct cache *cache, struct sequence *sequence,
                           const struct cache_args *args, struct error *error);

/* To the longest checkpoint that `tokens` begins with, or else to the start. */
recurd_status cache_look_up(struct cache *cache, struct sequence *sequence, bool created,
                            const struct cache_args *args, struct error *error);

recurd_status cache_import(struct cache *cache, struct sequence *sequence, bool created,
                           const struct cache_args *args, struct error *error);

/*
 * Whole checkpoints, with no sequence. objects/hold.h begins an offer, and holds a hit.
 */

/* The longest start of `tokens` at which each model has a checkpoint; or 0. `paging` may be NULL.
 */
int64_t cache_match(struct cache *cache, struct model *const *models, size_t count,
                    const struct prompt *tokens, const struct paging *paging,
                    struct checkpoint **found);

/* The slot if `state` is set, and then some pages, one after another at `data`. */
struct cache_part {
    bool state;
    size_t first;
    size_t count;
    char *data; /* on the host or the device */
};

/* RECURD_INVALID unless a checkpoint of that many tokens has the part. */
recurd_status cache_measure_part(const struct model *model, const struct paging *paging,
                                 size_t tokens, const struct cache_part *part, size_t *bytes,
                                 struct error *error);

/* Each copies a part that was measured: out of a state and its pages, or into the args' offer. */
recurd_status cache_get_part(struct cache *cache, struct snapshot *state,
                             const struct cache_part *part, const struct cache_args *args,
                             struct error *error);
recurd_status cache_put_part(struct cache *cache, const struct cache_part *part,
                             const struct cache_args *args, struct error *error);

/*
 * In place of a copy, gives where the part's slot and each of its pages lie in the host tier. False
 * if one is not there, or if callers cannot map that tier.
 */
bool cache_lend_part(struct cache *cache, struct hold *hold, const struct snapshot *state,
                     const struct cache_part *part, struct extent *loans);

/* Whether all that was lent under a hit's hold has been in its place ever since. */
bool cache_loans_stayed(const struct hold *hold);

enum put_durability {
    PUT_IN_MEMORY, /* until it spills, or the cache stops */
    PUT_SOON,      /* its files follow in the background, if there is a state directory */
    PUT_ON_DISK    /* `done` waits for them */
};

/* Makes the args' offer an orphan. The result has no checkpoint if another stands in for it. */
recurd_status cache_put(struct cache *cache, enum put_durability durability,
                        const struct cache_args *args, struct error *error);

/*
 * Leases. A lease is an attached caller's sole right to write a slot. The sequence cannot be
 * deleted while it lasts, so the slot is never reused under the holder.
 */

/* From here on, other changes are refused. Those accepted before still run. */
void lease_ask(struct cache *cache, struct sequence *sequence, uint64_t holder);

/* In its turn, with the sequence in its slot: from here on, the holder may write the slot. */
void lease_grant(struct cache *cache, struct sequence *sequence);

/* Ends a lease under which nothing was written. */
void lease_cancel(struct cache *cache, struct sequence *sequence);

/* The holder has finished with the slot; lease_end() follows once its positions have been read. */
void lease_return(struct sequence *sequence);

/* Ends a lease as one change to each layer; or, with NULL for `progress`, loses the sequence. */
void lease_end(struct cache *cache, struct sequence *sequence,
               const struct advance_progress *progress);

bool lease_any_of(const struct cache *cache, uint64_t holder);

/*
 * The holder has ended. Each sequence that it held goes back to its last checkpoint, or is lost.
 * Returns how many it held. A lease that is being granted or returned is left to that request.
 */
int64_t lease_forfeit_all(struct cache *cache, uint64_t holder);

/* Seeing and managing what is stored */

bool cache_filter_has_sequence(const struct cache_filter *filter, const struct sequence *sequence);
bool cache_filter_has_prefix(const struct cache_filter *filter, const struct checkpoint *prefix);

/* The strings last as long as the sequence, or the prefix. */
struct list_entry cache_summary(struct cache *cache, const struct sequence *sequence);
struct shared_prefix cache_prefix_summary(const struct cache *cache,
                                          const struct checkpoint *prefix);

/*
 * Gives the next few shared prefixes, perhaps none. A listing starts with a cursor of 0, and is
 * over when that is 0 again. It meets once each prefix that stays for all that time.
 */
size_t cache_next_prefixes(const struct cache *cache, int64_t *cursor,
                           struct checkpoint *prefixes[CACHE_MOST_NEXT_PREFIXES]);

/*
 * Erases what matches, here and in the store, and counts it. RECURD_LEASED if a sequence that
 * matches is leased. After a later failure, a part has been erased.
 */
recurd_status cache_erase(struct cache *cache, const struct cache_filter *filter,
                          struct cache_erased *erased, const struct cache_args *args,
                          struct error *error);

/*
 * Saves every sequence. Then `copy` runs on the disk's thread with the args' context, while no file
 * is renamed or removed, so that the state directory is as a kill would leave it.
 */
typedef recurd_status cache_copy_fn(void *context, struct error *error);
recurd_status cache_back_up(struct cache *cache, cache_copy_fn *copy, const struct cache_args *args,
                            struct error *error);

/*
 * The store. `done` comes within the store's time-out, with RECURD_STORAGE if need be. The work
 * then goes on alone, so what it finishes late is there for the next try.
 */

enum store_purpose {
    STORE_FOR_OPEN,   /* brings the sequence here, unless the copy here is the owner's */
    STORE_FOR_NEW,    /* refuses an id that the store has */
    STORE_FOR_BRANCH, /* the same, for a sequence whose caller supplies the state */
    STORE_FOR_LOOKUP, /* the same, and brings a published prefix that beats those here */
    STORE_FOR_DELETE  /* removes the sequence from the store */
};

struct store_query {
    enum store_purpose purpose;
    const char *id;      /* may be NULL for a look-up */
    struct model *model; /* for an open or a look-up */
    uint64_t epoch;      /* for a delete: 0, or the one that the sequence here must have */
    const char *tenant;
};

/* Comes before the request itself. Returns false if there is nothing to ask, or after a failure. */
bool cache_consult_store(struct cache *cache, const struct store_query *query,
                         const struct cache_args *args, struct error *error);

/* Publishes what has been put at these tokens. With NULL for `args`, only if the store keeps up. */
recurd_status cache_publish(struct cache *cache, struct model *model, struct prompt *tokens,
                            const struct cache_args *args, struct error *error);

/* cache_save(), and then an upload: of the sequence, of the checkpoint as a prefix, or of both. */
recurd_status cache_save_to_store(struct cache *cache, struct sequence *sequence, bool uploads,
                                  bool publishes, const struct cache_args *args,
                                  struct error *error);

#endif

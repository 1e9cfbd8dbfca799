/*
 * What the operations that talk to the store have in common. Each is about one name, and those that
 * lock a name run one after the other, in the order in which they came.
 *
 * A caller waits only until a deadline, and is then told RECURD_STORAGE; or nothing, if it can do
 * without the store. The operation goes on alone. Reads and uploads are judged apart, since a store
 * may refuse one and serve the other.
 */
#ifndef CACHE_REMOTE_EXCHANGE_H
#define CACHE_REMOTE_EXCHANGE_H

#include "cache/disk/stored.h"
#include "cache/engine/cache_op.h"
#include "protocol/base/limits.h"

enum {
    EXCHANGE_MOST = 4096,
    EXCHANGE_NAME_BYTES = LIMIT_TENANT_BYTES + LIMIT_ID_BYTES + 2
};

/* The `state` of such an operation. Its thread may read all but the lock and the deadline. */
struct exchange_state {
    const struct store_io *io;
    char tenant[LIMIT_TENANT_BYTES + 1];
    char name[EXCHANGE_NAME_BYTES]; /* in the store: "TENANT/ID" */
    const char *id;                 /* within the name */
    struct store_model model;       /* that of the operation, if it has one */
    struct prompt *prompt;          /* may be NULL */
    struct store_state state;       /* being moved; its file is -1 while none is open */

    /* For each page of a state that is downloaded: the page, or else the file that will be it. */
    struct arriving_page {
        struct snapshot *page;
        struct disk_file *file;
    } * arriving;
    size_t arrived;       /* how many, from the first on, have their page */
    struct stored header; /* of the next, while it is being read */

    const char *lock;              /* NULL, or the name that it holds or waits for */
    struct table_link lock_link;   /* while it is the last in that line */
    struct exchange_state *behind; /* the next in line */
    bool blocked;

    int64_t deadline_ms; /* 0 until it is set */
    bool optional;       /* the caller can do without the store */
    bool was_here;       /* and may do so only while the sequence still is */

    uint64_t epoch;   /* 0, or the one that the sequence must have */
    uint64_t used;    /* the sequence's, when it was found idle */
    uint64_t edition; /* of the checkpoint being uploaded */
    bool is_here;
    bool creates; /* its caller is about to create the sequence */
    bool uploads;
    bool publishes;
    bool is_unasked; /* a publication that no caller waits for */
    bool is_saved;   /* the caller's save has reached the disk */
    bool sent;       /* the upload was not one that the store had already */
    enum store_standing standing;
    size_t known_tokens; /* of the prompt, that a prefix here covers */
    struct store_match match;
    int64_t swept;
};

static inline struct exchange_state *exchange_of(const struct cache_op *op)
{
    return op->state;
}

/* Whether another daemon has taken over or deleted the sequence, as of the latest look. */
static inline bool exchange_is_outdated(const struct cache_op *op)
{
    return exchange_of(op)->standing == STORE_FOREIGN || exchange_of(op)->standing == STORE_DELETED;
}

/*
 * `model`, `id` and `args` may be NULL. The plan must be remote, and its end must call
 * exchange_end(). Returns NULL, with the error set, if too many operations wait for the store.
 */
struct cache_op *exchange_start(struct cache *cache, const struct cache_op_plan *plan,
                                const char *tenant, struct model *model, const char *id,
                                const struct cache_args *args, struct error *error);
void exchange_end(struct cache_op *op);

/* Gives the caller the store's time-out from now; or less, if it can do without. */
void exchange_allow(struct cache_op *op);
void exchange_make_optional(struct cache_op *op, int64_t duration_ms);

/* Answers the callers whose time is up. */
void exchange_check_deadlines(struct cache *cache);

/* Joins the line for `name`, which must last, and leaves the line that it led. */
void exchange_lock(struct cache_op *op, const char *name);

/* RECURD_OK once the operation has its lock, and a thread of that kind is free; else CACHE_WAIT. */
recurd_status exchange_await(const struct cache_op *op, enum io_thread thread);

/* The `on_complete` of a call that only reads. */
void exchange_note_read(struct cache_op *op);

/* Opens the handle on a file that exists, or creates it. */
recurd_status exchange_open_file(struct cache_op *op, const struct disk_file *file, bool creates);

/*
 * Prepares the upload of a checkpoint: opens a full file of it, lists its pages, and keeps their
 * files. If the checkpoint has only a link, this starts to write it out, and returns CACHE_WAIT.
 */
recurd_status exchange_open_checkpoint(struct cache_op *op, struct checkpoint *checkpoint);

/* Lets go of all that, once it has been sent. */
void exchange_close_checkpoint(struct cache_op *op);

/* The sequence of the operation's id; or NULL. */
struct sequence *exchange_find(const struct cache_op *op);

/* The operation's prompt, as the store names it. */
struct store_prefix exchange_prefix(const struct cache_op *op);

/* A step: finds the sequence's `standing` in the store. */
recurd_status exchange_look(struct cache_op *op);

/* A step: sets aside what only the copy here has, since another daemon owns the sequence now. */
recurd_status exchange_set_aside(struct cache_op *op);

/* A step: removes the sequence from the store. If it stays here after all, it is owed again. */
recurd_status exchange_remove_there(struct cache_op *op);

/* A step: deletes the copy here. */
recurd_status exchange_remove_here(struct cache_op *op);

#endif

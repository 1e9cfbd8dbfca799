/*
 * The one engine for whatever has to wait: for a turn, for room, for a thread or for the store.
 *
 * An operation is a list of steps, which run on the loop. A step returns RECURD_OK to go on to the
 * next, CACHE_WAIT to be run again from its start at the next pump, or a failure, which ends the
 * operation. A step may first start one call on a thread, or one child operation. The operation
 * then rests until that has finished, and ends if it failed.
 *
 * The oldest operation always goes first, so a newcomer never takes the room that it waits for.
 */
#ifndef CACHE_ENGINE_CACHE_OP_H
#define CACHE_ENGINE_CACHE_OP_H

#include "cache/cache.h"
#include "cache/memory/io_request.h"

typedef recurd_status cache_op_step_fn(struct cache_op *op);

struct cache_op_plan {
    cache_op_step_fn *const *steps;   /* the last is NULL */
    void (*end)(struct cache_op *op); /* NULL, or runs after any outcome, before `done` */
    bool takes_turn;                  /* on every layer */
    bool is_remote;                   /* it is polled only after `remote.has_news` has been set */
    size_t state_bytes;               /* that the engine allocates as its `state`, all zero */
};

struct thread_call {
    enum io_thread thread;
    recurd_status (*work)(struct cache_op *op, struct error *error);
    void (*on_complete)(struct cache_op *op); /* NULL, or runs on the loop; may clear the error */
    void (*on_start)(struct cache_op *op);    /* NULL, or runs on the loop just before `work` */
    bool yields;                              /* a few later calls may overtake it */
    int32_t overtaken;
    int32_t worker; /* the one that runs it, from `on_start` on */
};

struct cache_op {
    TAILQ_ENTRY(cache_op) link;
    struct cache *cache;
    const struct cache_op_plan *plan;
    cache_op_step_fn *const *step;
    struct cache_args args;
    struct cache_result result;
    struct cache_task *task; /* NULL, or the caller's own work */
    struct error error;      /* its status is RECURD_OK until the operation has failed */

    /* Each may be NULL. The operation keeps them alive, and lets go when it ends. */
    struct sequence *sequence;
    struct sequence *branch;
    struct model *model;
    struct checkpoint *checkpoint;
    struct checkpoint *successor; /* is being made, to take that checkpoint's place */
    struct snapshot *snapshot;
    struct hold *hold;                 /* that of the args */
    struct snapshot *filed;            /* it and its pages keep their files */
    struct disk_file *file;            /* is discarded, unless it has found an owner by then */
    struct advance_progress *progress; /* what was read from a leased slot */
    void *attachment_names;            /* ops/attaching.c's, from malloc() */
    void *state;                       /* the plan's own, from malloc() */
    void (*release_state)(struct cache_op *op); /* NULL, or lets go of what that refers to */

    /* What its plan has reserved. The engine gives back whatever is left when it ends. */
    struct room claim;
    size_t reserved_disk_bytes;
    size_t disk_limit;    /* under which those bytes were reserved */
    uint64_t file_number; /* of the full file that it will save, or has written */
    bool number_is_free;  /* no file has that number yet */

    bool leased;         /* the lease was held when the operation was accepted */
    bool drafted;        /* a draft was pending then */
    bool created;        /* the sequence was made for it */
    bool counted;        /* among the saves under way */
    bool fetched;        /* what it was to read has arrived */
    bool planned;        /* it has found that there can be room, and has begun to make it */
    bool sheds_own_save; /* the automatic save that it supersedes may give way beforehand */
    bool background;     /* no caller waits for it */
    enum file_role role;
    enum tier tier;
    int32_t layer;
    size_t cursor; /* the attachment that it has got to */

    uint32_t dead_ends;    /* evict.c's ways to find room that have failed in this step */
    int32_t disk_refusals; /* writes that found the disk fuller than was measured */
    bool making_room;      /* its call is for that, so later operations must not take the room */
    bool resting;          /* until its call or its child has finished */
    struct thread_call call;
    TAILQ_ENTRY(cache_op) queue_link;
    struct io_request request;

    int32_t ticket_count; /* for that many layers, from `layer` on */
    uint64_t tickets[];
};

/* `sequence` and `args` may be NULL. Returns NULL, with the error set, if there is no memory. */
struct cache_op *cache_op_start(struct cache *cache, const struct cache_op_plan *plan,
                                struct sequence *sequence, const struct cache_args *args,
                                struct error *error);

static inline recurd_status cache_op_started(const struct cache_op *op, const struct error *error)
{
    return op ? RECURD_OK : error->status;
}

/* Starts a call, and returns RECURD_OK. */
recurd_status cache_op_call(struct cache_op *op, struct thread_call call);

/* The `done` of a child, whose context is the parent. */
void cache_op_resume(void *parent, const struct cache_result *result);

/* Rests until the child has finished, if it `started` with RECURD_OK. Returns that status. */
recurd_status cache_op_await_child(struct cache_op *op, recurd_status started);

/* Children that run side by side. Their `done` is children_note(), with this as its context. */
struct children {
    int64_t under_way; /* their parent counts them in */
    int64_t failed;
    struct error failure; /* the first */
};

void children_note(void *children, const struct cache_result *result);
void children_note_failure(struct children *children, const struct error *failure);

/* The end of a step: waits for them all, and then fails if one has. */
recurd_status children_await(struct cache_op *op, const struct children *children);

/* Goes on with other steps instead, and returns RECURD_OK. */
recurd_status cache_op_turn_to(struct cache_op *op, cache_op_step_fn *const *steps);

/* Promises the operation room, if the ledger agrees; and gives back all that it reserved. */
recurd_status cache_op_claim(struct cache_op *op, struct room wanted, struct room freed);
void cache_op_release_room(struct cache_op *op);

/* For a plan that does not take the whole turn by itself. `layer` may be EVERY_LAYER. */
void cache_op_take_tickets(struct cache_op *op, int32_t layer);

/* Takes the turn of a sequence that was just created, until the operation's own ends. */
void cache_op_add_branch(struct cache_op *op, struct sequence *branch);
void cache_op_leave_turn(struct cache_op *op);

/* Each takes a reference of its own, in place of the one before. NULL just lets go. */
void cache_op_set_checkpoint(struct cache_op *op, struct checkpoint *checkpoint);
void cache_op_set_snapshot(struct cache_op *op, struct snapshot *snapshot);
void cache_op_keep_files(struct cache_op *op, struct snapshot *snapshot);
void cache_op_discard_file(struct cache_op *op);

/* For the end of an operation that made a sequence. Whatever waits for that sequence fails too. */
void cache_op_delete_if_failed(struct cache_op *op, struct sequence *made);

/* Steps. The first also waits until nothing is being copied to or from the slot. */
recurd_status cache_op_await_turn(struct cache_op *op);
recurd_status cache_op_check_halt(struct cache_op *op);
recurd_status cache_op_await_saves(struct cache_op *op);   /* of the sequence */
recurd_status cache_op_await_earlier(struct cache_op *op); /* that are remote, or not, as it is */

/* Takes each operation as far as it can go. Returns whether any got on. */
bool cache_op_pump(struct cache *cache);

/* Frees them all, without a word to their callers. */
void cache_op_discard_all(struct cache *cache);

#endif

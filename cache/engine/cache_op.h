/*
 * How operations run. An operation is a list of steps. A step returns RECURD_OK to go on to the
 * next, CACHE_WAIT to be run again from its start at the next pump, or a failure, which ends the
 * operation. It may first start one request, and the operation then rests until that has completed.
 *
 * The oldest operation always goes first, which is what keeps room from being taken by a newcomer.
 */
#ifndef CACHE_ENGINE_CACHE_OP_H
#define CACHE_ENGINE_CACHE_OP_H

#include "cache/engine/io_request.h"
#include "cache/ops/ops.h"

typedef recurd_status cache_op_step_fn(struct cache_op *op);

/* Steps end with NULL. */
struct cache_op_plan {
    cache_op_step_fn *const *steps;
    void (*end)(struct cache_op *op); /* NULL, or runs after any outcome, before `done` */
    bool takes_turn;                  /* on every layer */
};

struct cache_op {
    TAILQ_ENTRY(cache_op) link;
    struct cache *cache;
    const struct cache_op_plan *plan;
    cache_op_step_fn *const *step;
    struct cache_args args;
    struct cache_result result;
    struct error error; /* its status is RECURD_OK until the operation has failed */

    /* Each may be NULL. The operation keeps them alive. */
    struct sequence *sequence;
    struct sequence *branch;
    struct model *model;
    struct checkpoint *checkpoint;
    struct checkpoint *successor; /* that is being made, to take its place */
    struct snapshot *snapshot;
    struct advance_progress *progress; /* what was read from a leased slot */
    void *state;                       /* the plan's own, from malloc() */

    bool leased;           /* when it was accepted */
    bool drafted;          /* likewise */
    bool created;          /* the sequence was made for it */
    bool counted;          /* among the sequence's saves under way */
    bool loads;            /* it is finding the sequence a slot */
    bool fetched;          /* what it was to read has arrived */
    size_t reserved_bytes; /* on the disk, for its save */
    enum file_role role;
    enum tier tier;
    int32_t layer;

    unsigned dead_ends; /* evict.c's ways to find room that have failed in this step */
    bool making_room;   /* its request is for that, and later operations must not take the room */
    bool moving;
    struct io_request request;
    STAILQ_ENTRY(cache_op) io_request_link;

    bool has_tickets;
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

/* Takes the turn of a sequence that was just created, until the operation's own ends. */
void cache_op_add_branch(struct cache_op *op, struct sequence *branch);

/* Goes on with other steps instead, once this one returns RECURD_OK. */
recurd_status cache_op_turn_to(struct cache_op *op, cache_op_step_fn *const *steps);

/* Each takes a reference of its own, in place of the one before. NULL just lets go. */
void cache_op_set_checkpoint(struct cache_op *op, struct checkpoint *checkpoint);
void cache_op_set_image(struct cache_op *op, struct snapshot *snapshot);

void cache_op_leave_turn(struct cache_op *op);

/* For the end of an operation that made a sequence. Whatever waits for that fails too. */
void cache_op_delete_if_failed(struct cache_op *op, struct sequence *made);

/* Steps. The first also waits until nothing is being copied to or from the slot. */
recurd_status cache_op_await_turn(struct cache_op *op);
recurd_status cache_op_check_halt(struct cache_op *op);
recurd_status cache_op_await_saves(struct cache_op *op); /* of the sequence */

/* Frees them all, without a word to their callers. */
void cache_op_discard_all(struct cache *cache);

#endif

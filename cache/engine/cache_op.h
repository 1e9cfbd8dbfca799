/*
 * How errands run. An errand is a list of steps. A step returns RECURD_OK to go on to the next,
 * CACHE_WAIT to be run again from its start at the next pump, or a failure, which ends the errand.
 * It may first start one move, and the errand then rests until that has landed.
 *
 * The oldest errand always goes first, which is what keeps room from being taken by a newcomer.
 */
#ifndef CACHE_ENGINE_CACHE_OP_H
#define CACHE_ENGINE_CACHE_OP_H

#include "cache/engine/io_request.h"
#include "cache/ops/ops.h"

typedef recurd_status errand_step_fn(struct errand *errand);

/* Steps end with NULL. */
struct errand_plan {
    errand_step_fn *const *steps;
    void (*end)(struct errand *errand); /* NULL, or runs after any outcome, before `done` */
    bool takes_turn;                    /* on every layer */
};

struct errand {
    TAILQ_ENTRY(errand) link;
    struct cache *cache;
    const struct errand_plan *plan;
    errand_step_fn *const *step;
    struct order order;
    struct outcome outcome;
    struct error error; /* its status is RECURD_OK until the errand has failed */

    /* Each may be NULL. The errand keeps them alive. */
    struct sequence *sequence;
    struct sequence *branch;
    struct model *model;
    struct checkpoint *checkpoint;
    struct checkpoint *successor; /* that is being made, to take its place */
    struct image *image;
    struct advance_progress *progress; /* what was read from a leased slot */
    void *state;                       /* the plan's own, from malloc() */

    bool leased;           /* when it was accepted */
    bool drafted;          /* likewise */
    bool created;          /* the sequence was made for it */
    bool counted;          /* among the sequence's saves under way */
    bool loads;            /* it is finding the sequence a slot */
    bool fetched;          /* what it was to read has arrived */
    size_t reserved_bytes; /* on the disk, for its save */
    enum record_role role;
    enum tier tier;
    int32_t layer;

    unsigned dead_ends; /* room.c's ways to find room that have failed in this step */
    bool making_room;   /* its move is for that, and later errands must not take the room */
    bool moving;
    struct move move;
    STAILQ_ENTRY(errand) move_link;

    bool has_tickets;
    uint64_t tickets[];
};

/* `sequence` and `order` may be NULL. Returns NULL, with the error set, if there is no memory. */
struct errand *errand_start(struct cache *cache, const struct errand_plan *plan,
                            struct sequence *sequence, const struct order *order,
                            struct error *error);

static inline recurd_status errand_started(const struct errand *errand, const struct error *error)
{
    return errand ? RECURD_OK : error->status;
}

/* Takes the turn of a sequence that was just created, until the errand's own ends. */
void errand_add_branch(struct errand *errand, struct sequence *branch);

/* Goes on with other steps instead, once this one returns RECURD_OK. */
recurd_status errand_turn_to(struct errand *errand, errand_step_fn *const *steps);

/* Each takes a reference of its own, in place of the one before. NULL just lets go. */
void errand_set_checkpoint(struct errand *errand, struct checkpoint *checkpoint);
void errand_set_image(struct errand *errand, struct image *image);

void errand_leave_turn(struct errand *errand);

/* For the end of an errand that made a sequence. Whatever waits for that fails too. */
void errand_delete_if_failed(struct errand *errand, struct sequence *made);

/* Steps. The first also waits until nothing is being copied to or from the slot. */
recurd_status errand_await_turn(struct errand *errand);
recurd_status errand_check_halt(struct errand *errand);
recurd_status errand_await_saves(struct errand *errand); /* of the sequence */

/* Frees them all, without a word to their callers. */
void errand_discard_all(struct cache *cache);

#endif

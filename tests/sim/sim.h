/*
 * Drives the real cache with random operations, many at once, and holds it to the plain model:
 * every state that is served is right for its position, every accepted operation ends, every
 * sequence can advance, a refusal changes nothing, no acknowledged save or held checkpoint is lost,
 * a clean stop loses nothing, no file lacks a page and no page an owner, the ledger agrees with a
 * recount after every step, budgets hold, and in the end every byte is given back.
 */
#ifndef TESTS_SIM_SIM_H
#define TESTS_SIM_SIM_H

#include "tests/sim/machine.h"
#include "tests/sim/plain.h"

struct sim_plan {
    uint64_t seed; /* also picks the tiers, their budgets and the options */
    int64_t operations;
    struct faults faults;
    bool has_state_dir; /* whatever the seed */
    bool rots;          /* files get damaged, so saves may be lost; but no state may be wrong */
    bool traces;
};

struct sim_report {
    char violation[1024]; /* empty if there was none */
    int64_t calls;        /* up to the last operation */
    int64_t writes;
    int64_t states_checked;
    int64_t pages_checked;
    int64_t saves_checked; /* after a restart */
    int64_t refusals_checked;
    int64_t rests_checked; /* sequences that a crash found at rest */
    size_t most_overflow_bytes;
    struct cache_counters counters;
};

struct sim_report sim_run(const struct sim_plan *plan);

/* The rest is shared by the simulation's own files. */

enum {
    SIM_IDS = 10,
    SIM_MAX_GHOSTS = 8,
    SIM_ATTACHMENT_USE = 10,
    SIM_PAGE_USE = 11,
    SIM_DRAFT_USE = 20,
    SIM_DRAFT_BYTES = 40,
    SIM_MODEL_BYTES = 2 * MODEL_FILES * IO_ALIGNMENT /* which are written whatever the budget */
};

/* One sequence from its creation to its deletion, as its caller knows it. */
struct life {
    struct life *next; /* among all that ever were, so that late replies find theirs */
    struct name *name;
    struct sequence *sequence;
    struct history history;
    int64_t positions[PLAIN_LAYERS];
    uint64_t epoch;
    bool known;   /* or else it must be opened first */
    bool waiting; /* for a reply that tells where it stands */
    bool exact;   /* a clean stop saved it, so it must come back where it was */
    bool rested;  /* the same, but for its drafts, since it was saved at rest */
    bool drafted;
    struct hold *offer;                     /* NULL, or its next action uses this */
    int64_t saves;                          /* that may have been made so far */
    int64_t saved[PLAIN_MAX_TOKENS + 1];    /* which of them was acknowledged there; or 0 */
    uint8_t attached[PLAIN_MAX_TOKENS + 1]; /* that save's sim_cargo() */
    int64_t asks;                           /* checkpoints and saves that were asked for */
    int64_t held;                      /* the position of the checkpoint last asked for; or 0 */
    bool listed[PLAIN_MAX_TOKENS + 1]; /* its checkpoints as a clean stop found them */
    int64_t keeps_up_to;               /* later saves are being given up */
};

struct name {
    char id[8];
    char label[16]; /* with its tenant */
    struct model *model;
    struct life *life; /* NULL if it does not exist */

    /* Histories whose end has not been acknowledged, and which a crash may bring back. */
    struct history ghosts[SIM_MAX_GHOSTS];
    size_t ghost_count;
};

/* An advance, or a lease that is being asked for. */
struct sim_row {
    TAILQ_ENTRY(sim_row) link;
    struct life *life;
    struct sequence *sequence;
    int32_t layer;
    int32_t tokens;
    int32_t launched; /* of them; the device has the slot until the next step */
    bool poisons;
    bool leases; /* it has a ticket for every layer */
    uint64_t tickets[PLAIN_LAYERS];
};

struct call {
    LIST_ENTRY(call) link;
    struct sim *sim;
    struct life *life;
    struct history history; /* that the life is to have; or had, for a deletion */
    int64_t positions[PLAIN_LAYERS];
    struct safetensors_entry attachment;
    struct cache_part part;
    bool replaces; /* the life's history */
    int64_t save;  /* its number among the life's */
    struct cache_args args;
    void (*done)(struct call *call, const struct cache_result *result);
};

struct sim {
    const struct sim_plan *plan;
    struct sim_report report;
    struct machine *machine;
    struct cache *cache;
    struct rng *rng;
    bool mixed;         /* states of several sizes, and attachments */
    bool paged;         /* and pages */
    bool roomy;         /* the disk has room for everything */
    bool shares_disk;   /* others fill it and empty it */
    bool squeezed;      /* and have taken room that was promised, since the last start */
    bool had_obstacle;  /* since the rows that wait were accepted */
    size_t found_bytes; /* on the disk, at the last start */
    int64_t refusals;
    int64_t failures; /* of other kinds */
    bool stopped;     /* cleanly */
    int64_t operation;

    struct name names[SIM_IDS];
    struct life *lives;
    TAILQ_HEAD(, sim_row) rows;
    LIST_HEAD(, call) calls;
};

/* An attachment follows from the history up to here, so it is often unchanged. */
static inline int64_t sim_attachment_position(int64_t position)
{
    return position - (position > 0 ? (position - 1) % 8 : 0);
}

static inline uint8_t sim_cargo(bool has_attachments, bool has_pages)
{
    return (uint8_t)(has_attachments | has_pages << 1);
}

/* sim.c */
void sim_require(struct sim *sim, bool holds, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
void sim_trace(const struct sim *sim, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
void sim_judge_failure(struct sim *sim, const struct error *failure);
void sim_drain(struct sim *sim);

/* recount.c */
void sim_recount(struct sim *sim);
void sim_recount_pages(struct sim *sim);         /* of a cache at rest */
uint64_t sim_fingerprint(const struct sim *sim); /* of all that a refusal must leave as it is */

/* oracle.c */
struct life *sim_begin_life(struct sim *sim, struct name *name, struct sequence *sequence);
void sim_add_ghost(struct name *name, const struct history *history);
void sim_learn(struct sim *sim, struct life *life); /* where the cache says that it stands */

/* Whether the save at a position has been acknowledged, and not pushed out since. */
bool sim_save_is_due(const struct sim *sim, const struct life *life, int64_t position);
struct call *sim_call(struct sim *sim, struct life *life,
                      void (*done)(struct call *call, const struct cache_result *result));
void sim_end_call(struct call *call);
void sim_open(struct sim *sim, struct life *life, bool created);
void sim_read(struct sim *sim, struct life *life, struct wire_optional at);

/* rows.c */
void sim_add_row(struct sim *sim, struct life *life, int32_t layer, int32_t tokens, bool poisons);
void sim_ask_lease(struct sim *sim, struct life *life);
void sim_use_lease(struct sim *sim, struct life *life);
bool sim_step_rows(struct sim *sim);

/* pages.c */
void sim_offer(struct sim *sim, struct life *life, int64_t position);
void sim_put(struct sim *sim, struct life *life);
void sim_drop_offer(struct sim *sim, struct life *life);
void sim_fetch(struct sim *sim, struct life *life);              /* whatever its history matches */
void sim_get_orphan(struct sim *sim, struct checkpoint *orphan); /* and waits for it */
void sim_get(struct sim *sim, struct life *life, struct checkpoint *checkpoint, bool all);

/* actions.c */
void sim_act(struct sim *sim);

/* restarts.c */
enum sim_ending {
    SIM_KILL,
    SIM_POWER_CUT,
    SIM_REST, /* a power cut after ten idle seconds */
    SIM_STOP
};

void sim_boot(struct sim *sim);
void sim_restart(struct sim *sim, enum sim_ending ending);
void sim_forget_work(struct sim *sim);

#endif

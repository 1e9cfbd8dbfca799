/*
 * Drives the real cache with random operations, many at once, and holds it to the plain model:
 * every state that is served is right for its position, no acknowledged save is lost, a clean stop
 * loses nothing, budgets hold, nothing hangs, and in the end every byte is given back.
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
    int64_t saves_checked; /* after a restart */
    struct cache_counters counters;
};

struct sim_report sim_run(const struct sim_plan *plan);

/* The rest is shared by the simulation's own files. */

enum {
    SIM_IDS = 10,
    SIM_MAX_GHOSTS = 8,
    SIM_ATTACHMENT_USE = 10,
    SIM_DRAFT_USE = 20,
    SIM_DRAFT_BYTES = 40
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
    bool drafted;
    bool saved[PLAIN_MAX_TOKENS + 1]; /* acknowledged, and so due after a restart */
    int64_t keeps_up_to;              /* later saves are being given up */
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
    uint64_t ticket;
};

struct call {
    LIST_ENTRY(call) link;
    struct sim *sim;
    struct life *life;
    struct history history; /* that the life is to have; or had, for a deletion */
    int64_t positions[PLAIN_LAYERS];
    struct safetensors_entry attachment;
    bool replaces; /* the life's history */
    struct cache_args args;
    void (*done)(struct call *call, const struct cache_result *result);
};

struct sim {
    const struct sim_plan *plan;
    struct sim_report report;
    struct machine *machine;
    struct cache *cache;
    struct rng *rng;
    bool mixed;     /* states of several sizes, so that gaps may be too small */
    bool was_tight; /* something was fixed on the device since the last start */
    bool stopped;   /* cleanly */
    int64_t operation;

    struct name names[SIM_IDS];
    struct life *lives;
    TAILQ_HEAD(, sim_row) rows;
    LIST_HEAD(, call) calls;
};

/* sim.c */
void sim_require(struct sim *sim, bool holds, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
void sim_trace(const struct sim *sim, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
void sim_judge_failure(struct sim *sim, const struct error *failure);
void sim_drain(struct sim *sim);

/* lives.c */
struct life *sim_begin_life(struct sim *sim, struct name *name, struct sequence *sequence);
void sim_add_ghost(struct name *name, const struct history *history);
void sim_learn(struct sim *sim, struct life *life); /* where the cache says that it stands */
void sim_age_saves(const struct sim *sim, struct life *life, const struct sequence *sequence);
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

/* actions.c */
void sim_act(struct sim *sim);

/* restarts.c */
enum sim_ending {
    SIM_KILL,
    SIM_POWER_CUT,
    SIM_STOP
};

void sim_boot(struct sim *sim);
void sim_restart(struct sim *sim, enum sim_ending ending);
void sim_forget_work(struct sim *sim);

#endif

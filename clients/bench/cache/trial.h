/*
 * One trial of `recurd-bench cache`, and the daemon that it has to itself.
 *
 * A trial opens the daemon on a new state directory, takes its samples, and adds its findings to
 * the report. Any failed call ends it. Closing kills the daemon and removes the directory.
 */
#ifndef CLIENTS_BENCH_CACHE_TRIAL_H
#define CLIENTS_BENCH_CACHE_TRIAL_H

#include "clients/bench/harness/daemon_process.h"
#include "clients/bench/harness/program.h"
#include "clients/bench/harness/session.h"
#include "clients/bench/harness/subcommand.h"
#include "clients/bench/harness/timing.h"

struct cache_settings {
    struct options options;
    unsigned trials; /* 1 << index of each chosen trial; 0 means all */
    const char *device;
    const char *folder; /* in which the state directory is made */
    int32_t repeats;
    int32_t seconds;
    struct counts stored; /* few sequences, and many */
};

/* Set the first two fields, and clear the rest. A trial needs closing after a failure too. */
struct trial {
    const struct cache_settings *settings;
    const struct report *report;

    struct folder state_dir;
    struct daemon_process daemon;
    struct session session;
    double start_us; /* from the daemon's launch until it listened */
    float *row;      /* serves as one token's q, k and v */
};

typedef recurd_status trial_fn(struct trial *trial, struct error *error);

trial_fn trial_restore, trial_fork, trial_neighbours, trial_scale;

/* One layer, with a state of 1 KiB. */
extern const struct model trial_tiny_model;

recurd_status trial_open(struct trial *trial, const struct model *model, struct error *error);

/* The trial may then be opened again. */
void trial_close(struct trial *trial);

/* Stops the daemon cleanly, and starts another on the same directory, with none of it cached. */
recurd_status trial_restart(struct trial *trial, struct error *error);

size_t trial_state_bytes(const struct model *model);

/* One token through one layer, and through each in turn. Any thread may call these. */
recurd_status trial_step_layer(const struct trial *trial, recurd_sequence *sequence, int32_t layer,
                               struct error *error);
recurd_status trial_step(const struct trial *trial, recurd_sequence *sequence, struct error *error);

/* Gives a sequence of the tiny model a state that depends on `mark`, and saves it. */
recurd_status trial_save_tiny(recurd_sequence *sequence, int32_t mark, int64_t position,
                              const recurd_checkpoint_options *options, struct error *error);

/* How many states the daemon has restored so far, or -1. */
int64_t trial_count_restores(const struct trial *trial);

/* A measured figure beside the one that it is judged by. */
struct finding {
    const char *name;
    const char *unit;
    double measured;
    const char *reference_name;
    double reference;
    double goal; /* for the ratio of the two */
    bool at_least;
};

void trial_report(const struct trial *trial, struct finding finding);

#endif

/*
 * One trial of `recurd-bench cache`, and the daemon that it has to itself.
 *
 * A trial opens the daemon on a new state directory, takes its samples, and adds its findings to
 * the report. Closing kills the daemon and removes the directory.
 *
 * A trial keeps its first failure, and from then on these calls do nothing. So a trial reads as a
 * plain list of steps, and only its loops ask whether it is still going.
 */
#ifndef CLIENTS_BENCH_CACHE_TRIAL_H
#define CLIENTS_BENCH_CACHE_TRIAL_H

#include "clients/bench/harness/daemon_process.h"
#include "clients/bench/harness/session.h"
#include "clients/bench/harness/subcommand.h"
#include "clients/bench/harness/timing.h"

enum {
    TRIAL_MAX_SEQUENCES = 12
};

struct cache_settings {
    struct options options;
    unsigned trials; /* 1 << index of each chosen trial; 0 means all */
    const char *device;
    const char *folder; /* in which the state directory is made */
    int32_t repeats;
    int32_t seconds;
    struct counts stored; /* few sequences, and many */
};

/* Set the first two fields, and clear the rest. One thread at a time may use a trial. */
struct trial {
    const struct cache_settings *settings;
    const struct report *report;
    struct error failure;

    struct folder state_dir;
    struct daemon_process daemon;
    struct session session;
    double start_us; /* from the daemon's launch until it listened */
    float *row;      /* serves as one token's q, k and v */
    recurd_sequence *sequences[TRIAL_MAX_SEQUENCES];
    int32_t sequence_count;
};

typedef void trial_fn(struct trial *trial);

trial_fn trial_restore, trial_fork, trial_neighbours, trial_scale;

/* One layer, with a state of 1 KiB. */
extern const struct model trial_tiny_model;

/* False after a failure or a signal. */
bool trial_is_going(struct trial *trial);

/* Makes a call of librecurd, and keeps its failure. The second also takes its time as a sample. */
#define TRIAL_CALL(trial, call) (void)(trial_is_going(trial) && check_call(call, &(trial)->failure))
#define TRIAL_TIME(trial, samples, call)                                                           \
    (samples_start(samples), TRIAL_CALL(trial, call), samples_stop(samples))

void trial_open(struct trial *trial, const struct model *model);

/* A second connection to the trial's daemon, for its own model or for the tiny one. */
struct trial trial_join(const struct trial *trial, bool tiny);

/* A closed trial keeps its failure, and may be opened again. `joined` passes its failure on. */
void trial_close(struct trial *trial);
void trial_leave(struct trial *trial, struct trial *joined);

/* Stops the daemon cleanly, and starts another on the same directory, with none of it cached. */
void trial_restart(struct trial *trial);

/* A new sequence, whose handle lasts until the trial is closed. */
recurd_sequence *trial_add_sequence(struct trial *trial);

size_t trial_state_bytes(const struct trial *trial);

/* One token through one layer, and through each in turn. */
void trial_step_layer(struct trial *trial, recurd_sequence *sequence, int32_t layer);
void trial_step(struct trial *trial, recurd_sequence *sequence);

/* Gives a sequence of the tiny model a state that depends on `mark`, and saves it. */
void trial_save_tiny(struct trial *trial, recurd_sequence *sequence, int32_t mark, int64_t position,
                     const recurd_checkpoint_options *options);

/* How many states the daemon has restored so far. */
int64_t trial_count_restores(struct trial *trial);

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

void trial_report(struct trial *trial, struct finding finding);

#endif

/* The trials of `recurd-bench cache`. Each has a daemon of its own. */
#ifndef CLIENTS_BENCH_CACHE_TRIALS_H
#define CLIENTS_BENCH_CACHE_TRIALS_H

#include "clients/bench/cache/finding.h"
#include "clients/bench/cache/fixture.h"

struct trial_plan {
    struct fixture fixture; /* not open: the device, the folder and the model */
    int32_t repeats;
    int32_t seconds;
    int32_t counts[2]; /* of stored sequences */
};

/* A state of 1 KiB. */
extern const struct op_shape trial_tiny_shape;

typedef recurd_status trial_fn(const struct trial_plan *plan, struct fixture *fixture,
                               struct findings *findings, struct error *error);

/* `fixture` is a copy of the plan's, for the trial to adjust and open. Its caller closes it. */
trial_fn trial_restore, trial_fork, trial_neighbours, trial_scale;

static inline recurd_status trial_check_going(struct error *error)
{
    return visit_stopping ? error_set(error, RECURD_UNAVAILABLE, "interrupted") : RECURD_OK;
}

#endif

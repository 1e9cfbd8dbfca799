/* A simulated machine with one model, for tests that take one step at a time and wait for it. */
#ifndef TESTS_SIM_RIG_H
#define TESTS_SIM_RIG_H

#include "tests/sim/machine.h"
#include "tests/sim/plain.h"

struct rig {
    struct machine *machine;
    struct cache *cache;
    struct model *model;
    struct history history;  /* that every sequence follows */
    struct cache_args plain; /* whose `done` fills the error */
    struct error error;
};

/* The caller may change the machine's configuration before it boots, and destroys the machine. */
void rig_create(struct rig *rig);

/* Cuts the power, if the machine runs, and starts it. */
void rig_boot(struct rig *rig);

/* Runs the cache until only time could bring more work. */
void rig_settle(struct rig *rig);

/* Takes what the start of an operation with the `plain` args returned, and demands success. */
void rig_finish(struct rig *rig, recurd_status started);

struct sequence *rig_find(const struct rig *rig, const char *id);
struct sequence *rig_open(struct rig *rig, const char *id);

/* Checks each layer's state on the way. */
void rig_advance(struct rig *rig, struct sequence *sequence, int64_t position);

#endif

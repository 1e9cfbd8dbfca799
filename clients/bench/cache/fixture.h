/* A daemon of the benchmark's own, with a state directory, one model, and a client. */
#ifndef CLIENTS_BENCH_CACHE_FIXTURE_H
#define CLIENTS_BENCH_CACHE_FIXTURE_H

#include "clients/bench/harness/own_daemon.h"
#include "clients/bench/harness/visit.h"

#include <limits.h>

struct fixture {
    /* Set these; the rest starts as zero. */
    const char *device;
    const char *parent; /* the folder in which the state directory is made */
    struct op_shape shape;
    int32_t layers;
    int32_t slots; /* that the device's budget has room for, about */

    char folder[PATH_MAX];
    struct own_daemon daemon;
    recurd_client *client;
    recurd_model *model;
    double start_ms; /* from the daemon's launch until it listened */
    void *inputs;    /* of one token */
};

/* The site must be closed even if this fails. */
recurd_status fixture_open(struct fixture *fixture, struct error *error);
void fixture_close(struct fixture *fixture);

/* Stops the daemon cleanly, and starts another on the same directory, with none of it cached. */
recurd_status fixture_restart(struct fixture *fixture, struct error *error);

size_t fixture_state_bytes(const struct fixture *fixture);

/* Has the system forget the pages of every file in the directory. */
void fixture_drop_cache(const struct fixture *fixture);

/* Another connection, and the model through it. The caller releases both. */
recurd_status fixture_connect(const struct fixture *fixture, recurd_client **client,
                              recurd_model **model, struct error *error);

/* One token through one layer, and through each in turn. Any thread may call these. */
recurd_status fixture_step_layer(const struct fixture *fixture, recurd_sequence *sequence,
                                 int32_t layer, struct error *error);
recurd_status fixture_step(const struct fixture *fixture, recurd_sequence *sequence,
                           struct error *error);

/* One of the cache's counters, or -1. */
int64_t fixture_counter(const struct fixture *fixture, const char *name);

/* The daemon's resident memory, or 0 if the system does not say. */
size_t fixture_memory_bytes(const struct fixture *fixture);

#endif

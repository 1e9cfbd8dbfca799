/* A daemon of the benchmark's own, with a state directory, one model, and a client. */
#ifndef CLIENTS_BENCH_CACHE_FIXTURE_H
#define CLIENTS_BENCH_CACHE_FIXTURE_H

#include "clients/bench/harness/own_daemon.h"
#include "clients/bench/harness/visit.h"

#include <limits.h>

struct site {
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
recurd_status site_open(struct site *site, struct error *error);
void site_close(struct site *site);

/* Stops the daemon cleanly, and starts another on the same directory, with none of it cached. */
recurd_status site_restart(struct site *site, struct error *error);

size_t site_state_bytes(const struct site *site);

/* Has the system forget the pages of every file in the directory. */
void site_drop_cache(const struct site *site);

/* Another connection, and the model through it. The caller releases both. */
recurd_status site_connect(const struct site *site, recurd_client **client, recurd_model **model,
                           struct error *error);

/* One token through one layer, and through each in turn. Any thread may call these. */
recurd_status site_step_layer(const struct site *site, recurd_sequence *sequence, int32_t layer,
                              struct error *error);
recurd_status site_step(const struct site *site, recurd_sequence *sequence, struct error *error);

/* One of the cache's counters, or -1. */
int64_t site_counter(const struct site *site, const char *name);

/* The daemon's resident memory, or 0 if the system does not say. */
size_t site_memory_bytes(const struct site *site);

#endif

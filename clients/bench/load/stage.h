/*
 * A stage is one measurement at one rate. Each of its callers is a thread. They warm up together
 * and are timed together, while the calling thread samples the daemon for the timeline.
 *
 * Refused and failed requests are counted in the figures. Only a wrong output, a daemon that is
 * gone or a failure before the measurement fails the stage. It leaves no sequence behind.
 */
#ifndef CLIENTS_BENCH_LOAD_STAGE_H
#define CLIENTS_BENCH_LOAD_STAGE_H

#include "clients/bench/load/settings.h"

struct stage_plan {
    const char *name;
    double rate; /* 0 for a closed loop */
    double idle_s;
    bool without_prefills;
};

/* Adds the stage's figures to the object `figures`. */
recurd_status stage_run(struct stage_plan plan, const struct load *load, struct session *session,
                        json_t *figures, struct error *error);

#endif

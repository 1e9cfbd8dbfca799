/* One measurement at one rate. It opens its own callers, and leaves no sequence behind. */
#ifndef CLIENTS_BENCH_LOAD_STAGE_H
#define CLIENTS_BENCH_LOAD_STAGE_H

#include "clients/bench/load/inputs.h"

struct load_stage {
    const char *name;
    double rate; /* 0 for a closed loop */
    double idle_s;
    bool without_prefills;
};

/*
 * Refusals are counted in the figures. Only a wrong output, a daemon that is gone or a failure
 * before the measurement fails the stage. `client` is for looking on and cleaning up.
 */
recurd_status load_stage_run(const struct load_stage *stage, struct inputs *inputs,
                             recurd_client *client, json_t **figures, struct error *error);

#endif

/*
 * Runs a workload as one stage, as two for --compare-alone, or as a sweep of eight. A stage that
 * fails ends the run; requests that failed within a stage only make the report's "ok" false.
 */
#ifndef CLIENTS_BENCH_LOAD_WORKLOAD_H
#define CLIENTS_BENCH_LOAD_WORKLOAD_H

#include "clients/bench/load/settings.h"

/* Adds "stages" to `report`, and repeats the figures of the main stage beside it. */
recurd_status workload_run(const struct load *load, struct session *session, json_t *report,
                           struct error *error);

#endif

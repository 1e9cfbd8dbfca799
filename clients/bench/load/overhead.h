/*
 * `recurd-bench load --overhead`: what the daemon adds to a one-token request, and its cost at
 * rest.
 *
 * The request, a bare echo and the kernel alone take turns in short bursts, so that all three meet
 * the same machine, and yet none pays for waking what another left asleep. Any failure ends the
 * run.
 */
#ifndef CLIENTS_BENCH_LOAD_OVERHEAD_H
#define CLIENTS_BENCH_LOAD_OVERHEAD_H

#include "clients/bench/load/echo.h"
#include "clients/bench/load/settings.h"

/* Adds its figures to `report`. */
recurd_status overhead_run(const struct load *load, struct session *session, struct echo *echo,
                           json_t *report, struct error *error);

#endif

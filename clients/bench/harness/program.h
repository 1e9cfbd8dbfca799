/* What belongs to the whole process: the request to stop, and running out of host memory. */
#ifndef CLIENTS_BENCH_HARNESS_PROGRAM_H
#define CLIENTS_BENCH_HARNESS_PROGRAM_H

#include "protocol/base/error.h"

#include <stdatomic.h>

/* Set by a signal or a fatal failure. Measuring then ends early, and cleans up as usual. */
extern atomic_bool program_stopping;

/* Makes the first SIGINT or SIGTERM set program_stopping. A second one ends the process. */
void program_catch_signals(void);

/* Fails with "interrupted" once program_stopping is set. */
recurd_status program_check_stopping(struct error *error);

/* calloc() that never returns NULL: without memory, the process says so and exits with 1. */
void *program_alloc(size_t count, size_t size) __attribute__((returns_nonnull));

#endif

/* The subcommands of recurd-bench. Each gets its own name as argv[0] and returns the exit status.
 */
#ifndef CLIENTS_BENCH_COMMANDS_H
#define CLIENTS_BENCH_COMMANDS_H

#include "protocol/base/error.h"

enum {
    BENCH_EXIT_USAGE = 2
};

int bench_load(int argc, char **argv);
int bench_paths(int argc, char **argv);
int bench_kernels(int argc, char **argv);
int bench_cache(int argc, char **argv);

/* Prints why a command failed, and returns `exit_status`. */
int bench_complain(const char *command, struct error *error, int exit_status);

#endif

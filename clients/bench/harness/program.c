#include "clients/bench/harness/program.h"

#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

atomic_bool program_stopping;

static void stop(int signal)
{
    (void)signal;
    program_stopping = true;
}

void program_catch_signals(void)
{
    const struct sigaction once = {.sa_handler = stop,
                                   .sa_flags = (int)(SA_RESETHAND | SA_RESTART)};
    sigaction(SIGINT, &once, NULL);
    sigaction(SIGTERM, &once, NULL);
}

recurd_status program_check_stopping(struct error *error)
{
    return program_stopping ? error_set(error, RECURD_UNAVAILABLE, "interrupted") : RECURD_OK;
}

void *program_alloc(size_t count, size_t size)
{
    void *memory = calloc(count ? count : 1, size);
    if (memory)
        return memory;
    fprintf(stderr, "recurd-bench: no host memory for %zu times %zu bytes\n", count, size);
    _Exit(EXIT_FAILURE);
}

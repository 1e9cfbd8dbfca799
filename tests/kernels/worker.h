/*
 * Kernels run in a child process. A fault or a hang leaves a GPU context useless, so the test then
 * starts another child and goes on with the remaining cases.
 */
#ifndef TESTS_KERNELS_WORKER_H
#define TESTS_KERNELS_WORKER_H

#include "tests/kernels/trial.h"

#include <sys/types.h>

#define WORKER_ARGUMENT "--worker"

struct worker {
    pid_t pid; /* 0 while there is no child */
    int socket;
};

/* Indices into the tables of cases.h. */
struct worker_request {
    int family;
    int index;
    enum op_kind kind;
    recurd_dtype dtype;
    bool v_first;
    int variant;
    bool every_type;
};

/* Starts a child if need be. False if it died or did not answer. */
bool worker_ask(struct worker *worker, struct worker_request request,
                struct trial_verdict *verdict);

/* False if the child does not exit with success, as when a sanitizer has a complaint. */
bool worker_stop(struct worker *worker);

/* The child's main function. */
int worker_serve(const char *device, bool guards);

#endif

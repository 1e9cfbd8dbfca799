/*
 * Compares a long prompt's ids with those of its likely hits off the loop, so that the look-up that
 * follows delays no step. It only saves that look-up work: whatever has not been found equal here,
 * for any reason, is compared there.
 */
#ifndef SERVER_COMMANDS_COMPARISON_H
#define SERVER_COMMANDS_COMPARISON_H

#include "cache/cache.h"
#include "server/request/request.h"

struct comparison_args {
    struct model *const *models;
    size_t count;
    bool only_looks;                       /* the request is answered as soon as it is accepted */
    bool (*rest)(struct request *request); /* of the handler's `fetch` */
};

/* For a handler's `fetch`, with the request's tokens. */
bool comparison_fetch(struct request *request, struct comparison_args args);

#endif

/* One caller of the daemon: a connection, its sequences, and seeded inputs that it sends in turn.
 */
#ifndef CLIENTS_BENCH_LOAD_CALLER_H
#define CLIENTS_BENCH_LOAD_CALLER_H

#include "clients/bench/load/load.h"
#include "kernels/advance.h"
#include "kernels/reference/accuracy.h"

struct caller {
    const struct load *load;
    recurd_client *client;
    recurd_model *model;
    recurd_sequence **sequences;
    int32_t count;

    void *inputs[OP_INPUT_COUNT]; /* `rows` tokens each; NULL for what is not sent */
    int32_t rows;
    int32_t next_row;

    /* The latest request, over host memory. */
    struct advance advance;
    int32_t *cu_seqlens;
    int32_t layer;

    double *states; /* the reference's, [layers, count, ...]; NULL until first needed */
    struct accuracy output_accuracy;
    struct accuracy state_accuracy;
};

/*
 * Connects to `url` and opens `count` new sequences, for requests of up to `longest` tokens each.
 * `number` sets callers apart. A caller starts as all zero, and needs closing after a failure too.
 */
recurd_status caller_open(struct caller *caller, const struct load *load, const char *url,
                          int32_t number, int32_t count, int32_t longest, struct error *error);

/* Deletes the sequences through `client`, which may be the caller's own. */
void caller_close(struct caller *caller, recurd_client *client);

/* Advances one layer of every sequence by `length` tokens. */
recurd_status caller_advance(struct caller *caller, int32_t layer, int32_t length,
                             struct error *error);

/* Repeats the latest request in float64. It must have followed every request before that too. */
recurd_status caller_check_outputs(struct caller *caller, struct error *error);

/* Compares the daemon's states with where caller_check_outputs() has led. */
recurd_status caller_check_states(struct caller *caller, struct error *error);

#endif

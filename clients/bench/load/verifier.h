/*
 * Follows one head of one layer of a sequence in float64, through all of its tokens. That is cheap
 * enough to do under load, and a state that was lost, stale or another's shows in the next outputs.
 */
#ifndef CLIENTS_BENCH_LOAD_VERIFIER_H
#define CLIENTS_BENCH_LOAD_VERIFIER_H

#include "clients/bench/load/inputs.h"
#include "kernels/reference/accuracy.h"

struct verifier {
    int32_t layer;
    int32_t head;
    double *state; /* NULL if the sequence is not followed */
    float *window;
};

/* What one caller has checked. It starts as all zero. */
struct verdict {
    struct accuracy recent; /* too few to judge: one token's outputs may be all but zero */
    struct accuracy judged;
};

/* `number` picks the layer and the head. */
recurd_status verifier_begin(struct verifier *verifier, const struct load *load, uint64_t number,
                             struct error *error);
void verifier_end(struct verifier *verifier);

/* Takes in `tokens` inputs from `row` on. `outputs` is what the daemon gave for them, or NULL. */
recurd_status verifier_follow(struct verifier *verifier, const struct inputs *inputs, int32_t row,
                              int32_t tokens, const char *outputs, struct verdict *verdict,
                              struct error *error);

/* Holds the recent outputs to the bound by themselves, so that good ones cannot hide them. */
recurd_status verdict_reach(struct verdict *verdict, recurd_dtype dtype, struct error *error);

#endif

/*
 * Follows one value head of one layer of a sequence in float64, through all of its tokens. That is
 * cheap enough to do under load, and a state that was lost, stale or another sequence's shows in
 * the next outputs. verifier_judge() fails if those are further off than the kernels' bound.
 */
#ifndef CLIENTS_BENCH_HARNESS_VERIFIER_H
#define CLIENTS_BENCH_HARNESS_VERIFIER_H

#include "clients/bench/harness/inputs.h"
#include "kernels/reference/accuracy.h"

struct verifier {
    const struct inputs *inputs;
    int32_t layer;
    int32_t head;
    double *state; /* NULL while no sequence is followed */
    float *window;
};

/* Starts from a new sequence. */
struct verifier verifier_begin(const struct inputs *inputs, int32_t layer, int32_t head);
void verifier_end(struct verifier *verifier);

/*
 * Takes in `tokens` inputs from `row` on. `outputs` has all heads' outputs for those tokens, whose
 * error is added to `accuracy`, or is NULL.
 */
void verifier_follow(struct verifier *verifier, int32_t row, int32_t tokens, const char *outputs,
                     struct accuracy *accuracy);

recurd_status verifier_judge(const struct accuracy *accuracy, recurd_dtype dtype,
                             struct error *error);

#endif

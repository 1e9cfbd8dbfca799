/* Seeded tokens to send through a daemon, and the comparison of what came back with float64. */
#ifndef TESTS_SUPPORT_CHUNK_H
#define TESTS_SUPPORT_CHUNK_H

#include "kernels/reference/accuracy.h"
#include "kernels/reference/synth.h"
#include "protocol/ops/op.h"

#include <recurd/recurd.h>

struct chunk {
    struct op_call call; /* owns the inputs' data; gates and parameters are fp32 */
    char *output;        /* for every token */
    bool hard;           /* takes the bounds for hard inputs */
};

/* Tokens [first, first + count) of a chunk. */
struct span {
    int32_t first;
    int32_t count;
};

/* The arguments of an advance, with what they point to. It must not be moved once filled. */
struct chunk_call {
    recurd_advance_args args;
    recurd_advance_report report;
    recurd_sequence *sequence;
    recurd_tensor inputs[OP_INPUT_COUNT]; /* in the descriptor's order */
    recurd_option options[OP_MAX_OPTIONS];
};

/* `options` may be NULL. The parameters are there if the options need them. */
struct chunk chunk_make(const struct op_shape *shape, recurd_dtype dtype, int32_t tokens,
                        const struct synth_recipe *recipe, const struct op_options *options);
struct chunk chunk_usual(const struct op_shape *shape, recurd_dtype dtype, int32_t tokens,
                         uint64_t seed);
void chunk_free(struct chunk *chunk);

/* The values of an fp32 input, to tamper with. */
float *chunk_floats(const struct chunk *chunk, enum op_input input);

/* Layer 0 of one sequence. The outputs go to their place in the chunk's. */
void chunk_prepare(struct chunk_call *call, const struct chunk *chunk, recurd_sequence *sequence,
                   struct span span);
recurd_status chunk_advance(const struct chunk *chunk, recurd_sequence *sequence, struct span span);

/* How far the outputs, and `state` unless NULL, lie from running the span from a zero state. */
void chunk_compare(const struct chunk *chunk, struct span span, const float *state,
                   struct accuracy *of_outputs, struct accuracy *of_state);

/* Fails the test unless this layer took exactly the span, and outputs and state are within bounds.
 */
void chunk_verify(const struct chunk *chunk, struct span span, recurd_sequence *sequence,
                  size_t layer);

#endif

/*
 * The operators' gradients in float64, token by token: what every backward pass is measured
 * against.
 */
#ifndef KERNELS_REFERENCE_GRADIENTS_H
#define KERNELS_REFERENCE_GRADIENTS_H

#include "kernels/advance.h"

/* The caller owns every array. States are [sequences, value_heads, key_dim, value_dim]. */
struct reference_gradients {
    const double *initial;
    const double *d_outputs; /* [tokens, value_heads, value_dim] */
    double *d_states;        /* of the final states in, and of the initial ones out */

    /* For each input that is present, reference_input_elements() of zeros, which are added to. */
    double *d_inputs[OP_INPUT_COUNT];

    /*
     * NULL, or [value_heads] of zeros for a parameter with one element for each head. Its gradient
     * is a sum over tokens, and this receives the squares of the sums over each 64 of them.
     */
    double *term_squares[OP_INPUT_COUNT];
};

/* Of an input, were it dense. */
size_t reference_input_elements(const struct advance *advance, enum op_input input);

/*
 * Reads what reference_advance() does, of a layer without a convolution. It uses a core for each
 * key head, and aborts if it runs out of memory.
 */
void reference_backward(const struct advance *advance, const struct reference_gradients *gradients);

#endif

/*
 * The gradients of an advance: of its inputs, parameters and initial states, from those of its
 * outputs and final states. It needs nothing that the advance computed.
 *
 * As for an advance, backward_plan() looks only at shapes, types and alignment, and refuses what
 * has no backward pass. backward_launch() then fails only if the device does. This is a library of
 * its own, which the daemon does not link.
 */
#ifndef KERNELS_BACKWARD_BACKWARD_H
#define KERNELS_BACKWARD_BACKWARD_H

#include "kernels/advance.h"

enum {
    BACKWARD_ALIGNMENT = 16 /* of every gradient with a row for each token */
};

struct backward {
    /* Sequence i has state i, which is dense and fp32. The output and final states are not used. */
    struct advance forward;

    const void *d_output; /* like the output */
    const float *d_final; /* like the states; NULL is zero */

    /* For each input that is present: dense, of its shape and type. Unused tokens get zero. */
    void *d_inputs[OP_INPUT_COUNT];
    float *d_initial; /* like the states; may be NULL */
};

struct backward_plan {
    struct advance_plan own;
    int32_t segments;     /* that a sequence is cut into; 1 unless it is context parallel */
    int32_t summed_heads; /* value heads whose gradients of q and k a kernel sums itself */

    /* Of the advance without z, whose output z's gradient needs. */
    struct advance_plan ungated;
};

recurd_status backward_plan(const struct device *device, const struct backward *backward,
                            struct advance_choice choice, struct backward_plan *plan,
                            struct error *error);

/* Queues the kernels. It neither allocates device memory nor waits. */
recurd_status backward_launch(struct device_stream *stream, const struct backward *backward,
                              const struct backward_plan *plan, void *workspace,
                              struct error *error);

#endif

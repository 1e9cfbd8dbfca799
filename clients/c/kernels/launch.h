/*
 * Kernels that run in the caller's process, for an attachment or with no daemon: from public
 * arguments to a queued advance. Nothing here allocates, locks, waits or breaks a stream's capture.
 * A call goes through launch_read(), launch_plan() and launch_queue(), and any of them may refuse
 * it.
 */
#ifndef CLIENTS_C_KERNELS_LAUNCH_H
#define CLIENTS_C_KERNELS_LAUNCH_H

#include "kernels/advance.h"

#include <recurd/recurd.h>

/*
 * Start with the device, `advance.shape`, the parameters that a model holds in `advance.inputs`,
 * and `choice.deterministic`.
 */
struct launch {
    struct device *device;
    struct advance advance;
    bool infers_shape; /* what the shape leaves at 0 follows from the inputs */
    struct advance_choice choice;
    struct advance_plan plan;
    size_t output_bytes; /* that the inputs call for */
};

/* Checks the inputs, options, lengths and choice of kernel. It leaves `states` alone. */
recurd_status launch_read(struct launch *launch, const recurd_launch_args *args,
                          struct error *error);

recurd_status launch_plan(struct launch *launch, struct error *error);

/* Whether the call itself does the work, so that the arrays that steer it can be checked first. */
bool launch_is_immediate(const struct launch *launch, const void *stream);

/* Checks the remaining arguments, borrows the stream, and fills the report. */
recurd_status launch_ready(const struct launch *launch, const recurd_launch_args *args,
                           struct device_stream *stream, struct error *error);

/* Does that, and queues the kernels on `advance.states`. */
recurd_status launch_queue(struct launch *launch, const recurd_launch_args *args,
                           struct error *error);

/* Checks that an address is NULL, or aligned and within reach of the device's kernels. */
recurd_status launch_check_address(const struct launch *launch, const char *name,
                                   const void *address, size_t alignment, struct error *error);

#endif

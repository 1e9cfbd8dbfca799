/*
 * The caller's own states, windows and rings, as <recurd/ops.h> describes them. They become the
 * views of `struct advance` before planning, and are checked before launching. A wrong argument is
 * RECURD_INVALID, with its name in the message.
 */
#ifndef CLIENTS_C_KERNELS_CALLER_POOL_H
#define CLIENTS_C_KERNELS_CALLER_POOL_H

#include "clients/c/kernels/launch.h"

#include <recurd/ops.h>

/* From one dense slot to the next. */
size_t caller_pool_slot_bytes(const struct op_shape *shape, const recurd_ops_args *args);

/* Fills in all that concerns the slots. The shape and the lengths must be there already. */
recurd_status caller_pool_describe(struct launch *launch, const recurd_ops_args *args,
                                   struct error *error);

/* Checks addresses and strides, and where the work is done at once, the indices too. */
recurd_status caller_pool_check(const struct launch *launch, const recurd_ops_args *args,
                                struct error *error);

#endif

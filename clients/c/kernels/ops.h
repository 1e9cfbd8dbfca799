/* Reading a recurd_ops_args, which an advance and its backward pass share. */
#ifndef CLIENTS_C_KERNELS_OPS_H
#define CLIENTS_C_KERNELS_OPS_H

#include "clients/c/kernels/launch.h"

#include <recurd/ops.h>

/* Copies the arguments to `args`, and describes their advance. It does not plan. */
recurd_status ops_read(const recurd_ops_args *given, recurd_ops_args *args, struct launch *launch,
                       struct error *error);

/* What a call has in common with an attached one. */
recurd_launch_args ops_common_part(const recurd_ops_args *args);

#endif

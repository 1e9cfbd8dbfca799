// The Hopper kernel for gates per channel and for the delta product, as the host sees it.
#pragma once

#include "kernels/cuda/primitives/queue.cuh"

namespace recurd
{

extern const Family HOPPER_CHANNELS;

// Whether it is this kernel, and not chunk64's, that could take the call.
inline bool is_for_channels(const Call &call)
{
    return gates_channels(call.form) || call.options.householders > 1;
}

// Why the kernel cannot take this operator, shape and type, or null.
const char *channels_shape_objection(const Call &call);

} // namespace recurd

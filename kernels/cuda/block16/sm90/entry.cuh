// The Hopper kernel for gates per channel, as the host sees it.
#pragma once

#include "kernels/cuda/primitives/queue.cuh"

namespace recurd
{

extern const Family HOPPER_CHANNELS;

// Whether the call is this kernel's to take or refuse, and not chunk64's.
inline bool is_for_channels(const Call &call)
{
    return gates_channels(call.form) || call.options.householders > 1;
}

// Why the kernel cannot take this operator, shape and type, or null.
const char *channels_shape_objection(const Call &call);

} // namespace recurd

// The Hopper kernel for gates per channel, as the host sees it.
#pragma once

#include "kernels/cuda/primitives/queue.cuh"

namespace recurd
{

extern const Family HOPPER_CHANNELS;

// Why the kernel cannot take this operator, shape and type, or null.
const char *channels_shape_objection(const Call &call);

} // namespace recurd

// The blockwise kernel, which callers know as "portable", as the host sees it.
#pragma once

#include "kernels/cuda/primitives/queue.cuh"

namespace recurd
{

extern const Family BLOCKWISE;

// No model has wider heads with a delta key and a gate per channel, so the recurrent kernel takes
// those.
constexpr int MOST_ERASED_CHANNELS = 128;

} // namespace recurd

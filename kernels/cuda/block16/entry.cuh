// The blockwise kernel, which callers know as "portable", as the host sees it.
#pragma once

#include "kernels/cuda/primitives/queue.cuh"

namespace recurd
{

extern const Family BLOCKWISE;

} // namespace recurd

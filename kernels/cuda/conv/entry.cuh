// The convolution as a launch of its own, as the host sees it.
#pragma once

#include "kernels/cuda/primitives/queue.cuh"

namespace recurd
{

cudaError_t load_conv();

// Convolves into the workspace, and makes that the launch's q, k and v. Also moves the windows on,
// and keeps the spare bytes.
void run_conv(Queue &queue, Launch &launch);

// Only redirects q, k and v.
void use_convolved(advance &call, void *convolved);

} // namespace recurd

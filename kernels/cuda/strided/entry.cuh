// Gathering and scattering, as the host sees it.
#pragma once

#include "kernels/cuda/primitives/queue.cuh"

namespace recurd
{

cudaError_t load_strided();

} // namespace recurd

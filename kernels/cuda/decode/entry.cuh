// The decode kernel as the host sees it.
#pragma once

#include "kernels/cuda/primitives/queue.cuh"

namespace recurd
{

cudaError_t load_decode(const gpu_device &gpu);

bool can_decode(const Call &call);
bool decode_can_convolve(const Call &call);

void run_decode(Queue &queue, const Launch &launch);

} // namespace recurd

// The stages that only a split advance has, as the host sees them. launch.cuh lists all stages.
#pragma once

#include "kernels/cuda/primitives/queue.cuh"

namespace recurd
{

// Whether the code that this card runs was compiled to wait for earlier kernels.
bool kernels_await_each_other();

cudaError_t load_split();
void run_cp_scan(Queue &queue, const Launch &launch);
void run_cp_assign(Queue &queue, const Launch &launch);

cudaError_t load_correction();
void run_correction(Queue &queue, const Launch &launch);

} // namespace recurd

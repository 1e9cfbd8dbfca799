// From a plan to what its kernels are given.
#pragma once

#include "kernels/cuda/primitives/queue.cuh"

namespace recurd
{

// Fills in everything that follows from a plan. `workspace` may be null, to learn only its size.
Launch prepare_launch(const gpu_device &gpu, const Call &call, const struct advance_plan &plan,
                      void *workspace, size_t *workspace_bytes = nullptr);

const Family &family_of(advance_kernel kernel, const Call &call);

} // namespace recurd

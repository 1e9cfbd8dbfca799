// The Hopper kernel as the host sees it.
#pragma once

#include "kernels/cuda/primitives/queue.cuh"

namespace recurd
{

extern const Family HOPPER_DELTA;
extern const Family HOPPER_ADDITIVE; // without a delta term

// Whether this build has code for the card, and the card has the shared memory for it.
bool hopper_runs_on(const gpu_device &gpu);

// Why the kernel cannot take this operator and shape, or null.
const char *hopper_shape_objection(const gpu_device &gpu, const Call &call);

// The same, also considering the alignment of the tensors.
const char *hopper_objection(const gpu_device &gpu, const Call &call);

} // namespace recurd

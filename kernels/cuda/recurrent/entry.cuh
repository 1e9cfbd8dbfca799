// The kernels that go token by token, as the host sees them.
#pragma once

#include "kernels/cuda/primitives/queue.cuh"

namespace recurd
{

extern const Family RECURRENT;

// steps.cu: whole runs of any operator; only the short ones if the launch has a limit.
cudaError_t load_steps();
bool takes_narrow_steps(const gpu_device &gpu, const Call &call);
bool steps_can_convolve(const Call &call);
void run_steps(Queue &queue, Launch launch);

// deferred.cu: a few rows with deferred writes; or their commit.
cudaError_t load_deferred();
bool can_defer(const Call &call);
bool deferring_pays(const gpu_device &gpu, const Call &call);
void run_deferred(Queue &queue, const Launch &launch);

// channel_steps.cu: what deferred.cu hands on, if the gates are per channel.
cudaError_t load_channel_steps();
void run_channel_steps(Queue &queue, const Launch &launch);

// fold.cu: takes the rings into the states.
cudaError_t load_fold();
size_t ring_bytes(const Call &call); // 0 if such a layer has none
void run_fold(Queue &queue, Launch launch);

cudaError_t load_key_update();

} // namespace recurd

// Deferred steps of one token on small heads with a gate per channel, as the host sees them.
#pragma once

#include "kernels/cuda/primitives/queue.cuh"

namespace recurd
{

cudaError_t load_channel_decode();
bool can_decode_channels(const Call &call); // given that it can be deferred
void run_channel_decode(Queue &queue, const Launch &launch);

} // namespace recurd

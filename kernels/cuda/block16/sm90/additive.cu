// The instances of the Hopper kernel for GLA and RWKV-6.
#include "kernels/cuda/block16/sm90/channels.cuh"

namespace recurd::channels
{
const Instance NARROW_ADDITIVE = INSTANCE<64, Rule::ADDITIVE>;
const Instance WIDE_ADDITIVE = INSTANCE<128, Rule::ADDITIVE>;
} // namespace recurd::channels

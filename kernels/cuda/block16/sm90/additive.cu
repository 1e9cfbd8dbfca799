// The instances of the Hopper kernel for GLA and RWKV-6.
#include "kernels/cuda/block16/sm90/channels.cuh"

namespace recurd::channels
{
const Variant NARROW_ADDITIVE = VARIANT<64, Rule::ADDITIVE>;
const Variant WIDE_ADDITIVE = VARIANT<128, Rule::ADDITIVE>;
} // namespace recurd::channels

// The instances of the Hopper kernel for the delta product.
#include "kernels/cuda/block16/sm90/channels.cuh"

namespace recurd::channels
{
const Instance WIDE_PRODUCT = INSTANCE<128, Rule::PRODUCT>;
} // namespace recurd::channels

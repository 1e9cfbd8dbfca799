// The instances of the Hopper kernel for RWKV-7.
#include "kernels/cuda/block16/sm90/channels.cuh"

namespace recurd::channels
{
const Variant NARROW_RANK_TWO = VARIANT<64, Rule::RANK_TWO>;
} // namespace recurd::channels

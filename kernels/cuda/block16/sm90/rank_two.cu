// The instances of the Hopper kernel for RWKV-7.
#include "kernels/cuda/block16/sm90/channels.cuh"

namespace recurd::channels
{
const Instance NARROW_RANK_TWO = INSTANCE<64, Rule::RANK_TWO>;
} // namespace recurd::channels

// The instances of the Hopper kernel for KDA.
#include "kernels/cuda/block16/sm90/channels.cuh"

namespace recurd::channels
{
const Instance WIDE_DELTA = INSTANCE<128, Rule::DELTA>;
} // namespace recurd::channels

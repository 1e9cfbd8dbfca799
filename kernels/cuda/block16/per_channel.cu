#include "kernels/cuda/block16/blockwise.cuh"

namespace recurd::blockwise
{

const Variants PER_CHANNEL = VARIANTS<Form::PER_CHANNEL>;

} // namespace recurd::blockwise

#include "kernels/cuda/block16/blockwise.cuh"

namespace recurd::blockwise
{

const Variants PER_HEAD = VARIANTS<Form::PER_HEAD>;

} // namespace recurd::blockwise

#include "kernels/cuda/block16/blockwise.cuh"

namespace recurd::blockwise
{

const Variants RANK_TWO = VARIANTS<Form::RANK_TWO>;

} // namespace recurd::blockwise

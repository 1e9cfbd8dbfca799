#include "kernels/cuda/block16/blockwise.cuh"

namespace recurd::blockwise
{

const Variants RANK_TWO = {VARIANT<64, Form::RANK_TWO>,
                           VARIANT<MOST_ERASED_CHANNELS, Form::RANK_TWO>};

} // namespace recurd::blockwise

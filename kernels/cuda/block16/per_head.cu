#include "kernels/cuda/block16/blockwise.cuh"

namespace recurd::blockwise
{

const Variants PER_HEAD = {VARIANT<64, Form::PER_HEAD>, VARIANT<128, Form::PER_HEAD>,
                           VARIANT<256, Form::PER_HEAD>};

} // namespace recurd::blockwise

#include "kernels/cuda/block16/blockwise.cuh"

namespace recurd::blockwise
{

const Variants PER_CHANNEL = {VARIANT<64, Form::PER_CHANNEL>, VARIANT<128, Form::PER_CHANNEL>,
                              VARIANT<256, Form::PER_CHANNEL>};

} // namespace recurd::blockwise

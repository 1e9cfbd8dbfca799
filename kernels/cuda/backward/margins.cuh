// Whether 16-bit operands have served a head with a delta term. The kernels on the tensor cores
// take every head, and leave *margins* for each chunk: how far it is from one way of failing.
// Errors add up over a sequence as margins do, so a few poor chunks do not decide. A head of a
// sequence is too hard if one of its sums is negative or NaN, and the fp32 kernels then do it
// again.
#pragma once

#include "kernels/cuda/backward/entry.cuh"

namespace recurd::gradients
{

enum MarginKind {
    CANCELLATION, // these two are those of the forward pass, in primitives/margins.cuh
    BUILD_UP,

    // A state that forgets nearly all at each token has rank one. The gradient of an early read is
    // then a single dot product, which may cancel.
    MEMORY,

    // Where keys span few directions, only the gates hold the state's gradient down in the others.
    // It grows there, and its rounding swamps what the keys read of it. The last kernel weighs the
    // squares that were rounded against those of the result.
    ROUNDING,
    MARGIN_KINDS
};

struct ChunkMargins {
    float of_block[ROUNDING][CHUNK_BLOCKS];
    float of_part[OP_MAX_HEAD_DIM / BLOCK]; // ROUNDING, for each of the call's unsummed_parts

    DEVICE static ChunkMargins &find(const Pass &pass, int chunk, int head)
    {
        return pass.margins[int64_t(chunk) * pass.call.shape.value_heads + head];
    }
};

} // namespace recurd::gradients

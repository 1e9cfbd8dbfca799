// Describing a packed tensor to TMA, on the host.
#pragma once

#include "kernels/cuda/chunk64/sm90/copies.cuh"
#include "kernels/cuda/primitives/queue.cuh"

namespace recurd
{

struct PackedShape {
    int tokens, heads, columns;
};

// A box has 128 bytes of each of `box_rows` tokens, and the axes are explained at TokenSpan. An
// absent tensor leaves the map as it is.
inline void map_tokens(Queue &queue, CUtensorMap &map, const advance_tensor &tensor,
                       PackedShape shape, cuuint32_t box_rows)
{
    if (!tensor.data)
        return;
    const cuuint32_t size = element_bytes(tensor.dtype);
    const cuuint64_t head_bytes = size * shape.columns;
    const cuuint64_t row_bytes =
        shape.tokens > 1 ? size * tensor.token_stride : shape.heads * head_bytes;
    const cuuint64_t sizes[] = {cuuint64_t(shape.columns), TokenSpan::DEPTH,
                                cuuint64_t(shape.tokens) + 1, TokenSpan::DEPTH + 1,
                                cuuint64_t(shape.heads)};
    const cuuint64_t strides[] = {row_bytes, row_bytes, TokenSpan::STRIDE_MODULUS - row_bytes,
                                  head_bytes};
    const cuuint32_t box[] = {128 / size, box_rows, 1, 1, 1}, steps[] = {1, 1, 1, 1, 1};
    if (queue.gpu.driver.encode_tensor_map(
            &map, size == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT32, 5,
            const_cast<void *>(tensor.data), sizes, strides, box, steps,
            CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
            CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS)
        queue.note(cudaErrorInvalidValue);
}

} // namespace recurd

// Gathers or scatters a batch of tensors in one launch. Each row of blocks takes one tensor, and
// neighbouring threads take neighbours on its dense side. Even a transposed state then moves many
// times faster than the bus to the host that it is bound for.
#include "kernels/cuda/strided/entry.cuh"

#include <algorithm>

namespace recurd
{
namespace
{

constexpr int THREADS = 256;
constexpr int SHARE = 4; // elements that a thread of the largest tensor takes

DEVICE char *locate(const strided_copy &copy, uint32_t index)
{
    int64_t offset = 0;
#pragma unroll
    for (int axis = STRIDED_RANK - 1; axis > 0; axis--) {
        const uint32_t length = copy.shape[axis], above = index / length;
        offset += int64_t(index - above * length) * copy.strides[axis];
        index = above;
    }
    return copy.strided + offset + int64_t(index) * copy.strides[0];
}

// Calls move(strided, dense) with the addresses of each element that is this thread's.
template <class Move>
DEVICE void for_each_element(const strided_copy &copy, int dense_bytes, Move move)
{
    const uint32_t count = copy.shape[0] * copy.shape[1] * copy.shape[2] * copy.shape[3];
#pragma unroll 1
    for (uint32_t i = blockIdx.x * THREADS + threadIdx.x; i < count; i += gridDim.x * THREADS)
        move(locate(copy, i), copy.dense + size_t(i) * dense_bytes);
}

template <class Bits>
DEVICE void copy_bits(const strided_copy &copy, bool gathers)
{
    for_each_element(copy, sizeof(Bits), [&](char *strided, char *dense) {
        *reinterpret_cast<Bits *>(gathers ? dense : strided) =
            *reinterpret_cast<const Bits *>(gathers ? strided : dense);
    });
}

DEVICE void convert(const strided_copy &copy, bool gathers)
{
    const recurd_dtype from_type = gathers ? copy.strided_type : copy.dense_type;
    const recurd_dtype to_type = gathers ? copy.dense_type : copy.strided_type;
    for_each_element(copy, element_bytes(copy.dense_type), [&](char *strided, char *dense) {
        const char *from = gathers ? strided : dense;
        const uint32_t bits = from_type == RECURD_F32 ? *reinterpret_cast<const uint32_t *>(from)
                                                      : *reinterpret_cast<const uint16_t *>(from);
        store_element(gathers ? dense : strided, to_type, 0, bits_to_float(bits, from_type));
    });
}

__global__ void __launch_bounds__(THREADS) copy_strided(const __grid_constant__ strided_batch batch)
{
    const strided_copy &copy = batch.copies[blockIdx.y];
    const bool gathers = batch.direction == STRIDED_GATHER;
    await_earlier_kernels();
    if (copy.element_bytes == 16)
        copy_bits<uint4>(copy, gathers);
    else if (copy.element_bytes == 8)
        copy_bits<uint2>(copy, gathers);
    else if (copy.element_bytes == 4)
        copy_bits<uint32_t>(copy, gathers);
    else if (copy.element_bytes == 2)
        copy_bits<uint16_t>(copy, gathers);
    else if (copy.element_bytes == 1)
        copy_bits<uint8_t>(copy, gathers);
    else
        convert(copy, gathers);
}

} // namespace

cudaError_t load_strided()
{
    return load_kernels({copy_strided});
}

} // namespace recurd

recurd_status gpu_copy_strided(device_stream *stream, const strided_batch *batch, error *error)
{
    using namespace recurd;
    int64_t most = 0;
    for (int i = 0; i < batch->count; i++)
        most = std::max(most, strided_elements(&batch->copies[i]));
    Queue queue(stream);
    queue.launch(copy_strided, dim3(divide_up<int64_t>(most, THREADS * SHARE), batch->count),
                 THREADS, 0, *batch);
    return gpu_check(queue.result, "launch a strided copy", error);
}

// RWKV-7's key update alone. The advance kernels fuse it, so this serves callers that need k
// itself.
#include "kernels/cuda/recurrent/entry.cuh"

namespace recurd
{
namespace
{

constexpr int THREADS = 128;
constexpr int STRIP = 8; // tokens of one channel that a thread takes

__global__ void __launch_bounds__(THREADS) update_keys(const __grid_constant__ key_update update)
{
    const int channel = blockIdx.y * THREADS + threadIdx.x;
    const int64_t first = int64_t(blockIdx.x) * STRIP;
    await_earlier_kernels();
    if (channel >= update.channels)
        return;
    const float ka = load_element(update.ka, 0, channel);
    uint32_t k[STRIP], rate[STRIP];
#pragma unroll
    for (int i = 0; i < STRIP; i++) {
        const bool present = first + i < update.tokens;
        k[i] = present ? load_bits(update.k, first + i, channel) : 0;
        rate[i] = present ? load_bits(update.rate, first + i, channel) : 0;
    }
#pragma unroll
    for (int i = 0; i < STRIP; i++)
        if (first + i < update.tokens)
            store_element(update.output, update.k.dtype, (first + i) * update.channels + channel,
                          updated_key(bits_to_float(k[i], update.k.dtype),
                                      bits_to_float(rate[i], update.rate.dtype), ka));
}

} // namespace

cudaError_t load_key_update()
{
    return load_kernels({update_keys});
}

} // namespace recurd

recurd_status gpu_update_keys(device_stream *stream, const key_update *update, error *error)
{
    using namespace recurd;
    Queue queue(stream);
    const dim3 blocks(divide_up<int64_t>(update->tokens, STRIP),
                      divide_up(update->channels, THREADS));
    queue.launch(update_keys, blocks, THREADS, 0, *update);
    return gpu_check(queue.result, "launch the key update", error);
}

// The convolution and the spare bytes, ahead of a kernel that does not fuse them.
//
// One launch convolves all the packed tokens as if they were one sequence. A second then puts right
// the first few of each, from its window, and moves that on.
#include "kernels/cuda/edges.cuh"
#include "kernels/cuda/kernels.cuh"

#include <algorithm>

namespace recurd
{
namespace
{

constexpr int THREADS = 128;
constexpr int STRIP = 16; // tokens that a thread convolves

// Where a channel of the convolution comes from.
struct Channel {
    op_input input = OP_Q;
    int offset = INT32_MAX;

    DEVICE Channel(const Launch &launch, int channel)
    {
#pragma unroll
        for (const op_input candidate : {OP_Q, OP_K, OP_V}) {
            const int past = channel - launch.first_channels[candidate];
            if (past >= 0 && past < offset) {
                input = candidate;
                offset = past;
            }
        }
    }
};

// A thread takes WIDTH neighbouring channels, 1 or 4.
template <class T, int WIDTH>
__global__ void __launch_bounds__(THREADS) convolve(const __grid_constant__ Launch launch)
{
    const advance &call = launch.call;
    const int channels = call.shape.conv_channels;
    const int channel = (blockIdx.y * THREADS + threadIdx.x) * WIDTH, first = blockIdx.x * STRIP;
    await_earlier_kernels();
    if (channel >= channels)
        return;
    const Channel source(launch, channel);
    const advance_tensor &tensor = call.inputs[source.input];

    float4 x[MAX_TAPS - 1 + STRIP] = {};
#pragma unroll
    for (int i = 0; i < MAX_TAPS - 1 + STRIP; i++) {
        const int64_t token = int64_t(first) + i - (MAX_TAPS - 1);
        const T *at =
            static_cast<const T *>(tensor.data) + token * tensor.token_stride + source.offset;
        if (token >= 0 && token < call.tokens)
            x[i] = WIDTH == 4 ? load_quad(at) : float4{float(*at)};
    }
    Filter filters[WIDTH];
#pragma unroll
    for (int c = 0; c < WIDTH; c++)
        filters[c] = Filter(call, channel + c);
#pragma unroll
    for (int i = 0; i < STRIP; i++) {
        if (i >= call.tokens - first)
            return;
        float4 y{};
#pragma unroll
        for (int c = 0; c < WIDTH; c++)
            (&y.x)[c] = filters[c]([&](int back) {
                return back < call.shape.conv_width ? (&x[i + MAX_TAPS - 1 - back].x)[c] : 0;
            });
        T *to = static_cast<T *>(launch.convolved) + int64_t(first + i) * channels + channel;
        if constexpr (WIDTH == 4)
            store_quad(to, y);
        else
            *to = T(y.x);
    }
}

// Block (sequence, group of channels).
__global__ void __launch_bounds__(THREADS) cross_edges(const __grid_constant__ Launch launch)
{
    const advance &call = launch.call;
    const int sequence = blockIdx.x, channel = blockIdx.y * THREADS + threadIdx.x;
    await_earlier_kernels();
    if (slot_offset(launch, sequence) == PADDING)
        return;
    const Edges edges(launch, sequence);
    edges.keep_spare(channel, gridDim.y * THREADS);
    if (call.shape.conv_width == 0 || channel >= call.shape.conv_channels)
        return;
    const Channel source(launch, channel);
    const int64_t first = launch.first_token(sequence);
    for (int token = 0; token < min(launch.length(sequence), call.shape.conv_width - 1); token++)
        store_element(launch.convolved, call.inputs[OP_Q].dtype,
                      (first + token) * call.shape.conv_channels + channel,
                      edges.convolved(source.input, source.offset, token));
    edges.move_window(source.input, source.offset);
}

// By type, and by whether the channels can be taken in fours.
void (*const CONVOLVE[3][2])(Launch) = {{convolve<float, 1>, convolve<float, 4>},
                                        {convolve<half, 1>, convolve<half, 4>},
                                        {convolve<bf16, 1>, convolve<bf16, 4>}};
static_assert(RECURD_F32 == 0 && RECURD_F16 == 1 && RECURD_BF16 == 2);

bool comes_in_fours(const Launch &launch)
{
    uintptr_t elements = launch.call.shape.conv_channels;
    for (const op_input input : {OP_Q, OP_K, OP_V}) {
        const advance_tensor &tensor = launch.call.inputs[input];
        elements |= uintptr_t(tensor.data) / element_bytes(tensor.dtype) | tensor.token_stride |
                    launch.first_channels[input];
    }
    return elements % 4 == 0;
}

} // namespace

cudaError_t load_edges()
{
    for (const auto &kernels : CONVOLVE)
        if (const cudaError_t result = load_kernels({kernels[0], kernels[1]}))
            return result;
    return load_kernels({cross_edges});
}

void run_edges(Queue &queue, Launch &launch)
{
    advance &call = launch.call;
    const recurd_dtype dtype = call.inputs[OP_Q].dtype;
    const int channels = call.shape.conv_width ? call.shape.conv_channels : 0;
    if (channels && call.tokens > 0 && call.longest >= call.shape.conv_width) {
        const bool fours = comes_in_fours(launch);
        const dim3 blocks(divide_up<int64_t>(call.tokens, STRIP),
                          divide_up(channels, THREADS * (fours ? 4 : 1)));
        queue.launch(CONVOLVE[dtype][fours], blocks, THREADS, 0, launch);
    }
    const int threads = std::max({channels, call.shape.spare_bytes / 8, 1});
    queue.launch(cross_edges, dim3(call.sequences, divide_up(threads, THREADS)), THREADS, 0,
                 launch);
    use_convolved(call, launch.convolved);
}

void use_convolved(advance &call, void *convolved)
{
    if (call.shape.conv_width == 0)
        return;
    const recurd_dtype dtype = call.inputs[OP_Q].dtype;
    for (const op_input input : {OP_Q, OP_K, OP_V}) {
        const int first = op_conv_offset(&call.shape, &call.options, input);
        call.inputs[input] = {in_slot(convolved, first * element_bytes(dtype)), dtype,
                              call.shape.conv_channels};
    }
}

} // namespace recurd

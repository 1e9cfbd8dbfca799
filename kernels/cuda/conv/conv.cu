// The convolution and the spare bytes, ahead of a kernel that does not fuse them.
//
// One launch convolves all the packed tokens as if they were one sequence. A second then puts right
// the first few of each, from its window, and moves that on.
#include "kernels/cuda/conv/conv.cuh"
#include "kernels/cuda/conv/entry.cuh"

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
    const Call &call = launch.call;
    const int channels = call.shape.conv_channels;
    const int channel = (blockIdx.y * THREADS + threadIdx.x) * WIDTH, first = blockIdx.x * STRIP;
    await_earlier_kernels();
    if (channel >= channels)
        return;
    const Channel source(launch, channel);
    const advance_tensor &tensor = call.inputs[source.input];

    using Bits =
        std::conditional_t<WIDTH == 1, T, std::conditional_t<sizeof(T) == 2, uint2, uint4>>;
    Bits x[MAX_TAPS - 1 + STRIP] = {};
    const T *from = static_cast<const T *>(tensor.data) + source.offset;
#pragma unroll
    for (int i = 0; i < MAX_TAPS - 1 + STRIP; i++)
        if (const int token = first + i - (MAX_TAPS - 1); unsigned(token) < unsigned(call.tokens))
            x[i] = *reinterpret_cast<const Bits *>(from + token * tensor.token_stride);
    Filter::Raw raw[WIDTH];
    Filter filters[WIDTH];
    Window windows[WIDTH] = {};
#pragma unroll
    for (int c = 0; c < WIDTH; c++)
        raw[c] = Filter::fetch(call, channel + c);
#pragma unroll
    for (int c = 0; c < WIDTH; c++)
        filters[c] = Filter(call, raw[c]);
#pragma unroll
    for (int i = 0; i < MAX_TAPS - 1 + STRIP; i++) {
        const T *at = reinterpret_cast<const T *>(x + i);
        float4 y = WIDTH == 4 ? load_quad(at) : float4{float(*at)};
#pragma unroll
        for (int c = 0; c < WIDTH; c++)
            (&y.x)[c] = filters[c].take(windows[c], (&y.x)[c]);
        const int token = first + i - (MAX_TAPS - 1);
        T *to = static_cast<T *>(launch.convolved) + int64_t(token) * channels + channel;
        if (i < MAX_TAPS - 1 || token >= call.tokens)
            continue;
        if constexpr (WIDTH == 4)
            store_quad(to, y);
        else
            *to = T(y.x);
    }
}

// Block (sequence, group of channels).
__global__ void __launch_bounds__(THREADS) conv_boundaries(const __grid_constant__ Launch launch)
{
    const Call &call = launch.call;
    const int sequence = blockIdx.x, channel = blockIdx.y * THREADS + threadIdx.x;
    await_earlier_kernels();
    const int64_t slot = slot_offset(launch, sequence);
    if (slot == PADDING || (launch.speculates() && launch.length(sequence) == 0))
        return;
    const Conv conv(launch, sequence, slot);
    conv.keep_spare(channel, gridDim.y * THREADS);
    if (call.shape.conv_width == 0 || channel >= call.shape.conv_channels)
        return;
    const Channel source(launch, channel);
    const advance_tensor &tensor = call.inputs[source.input];
    const int64_t first = launch.first_token(sequence);
    const int length = launch.length(sequence);

    // The last inputs before token `end`, oldest first. A draft's window is kept from its first
    // token.
    const auto fetch_before = [&](int end) {
        const int past = end - (MAX_TAPS - 1);
        return Fetched<MAX_TAPS - 1>(tensor, first + past, source.offset, tensor.token_stride,
                                     [&](int i) { return past + i >= 0; });
    };
    const int end = launch.speculates() ? 1 : launch.taken(sequence);
    const auto opens = [&](int i) { return i < length; };
    const Fetched<MAX_TAPS - 1> opening(tensor, first, source.offset, tensor.token_stride, opens);
    const Fetched<MAX_TAPS - 1> closing = fetch_before(end), old = conv.fetch_window(channel);
    const Filter filter(call, Filter::fetch(call, channel));
    Window window = Window::of(old), moved = window;
#pragma unroll
    for (int i = 0; i < MAX_TAPS - 1; i++) {
        if (opens(i))
            store_element(launch.convolved, tensor.dtype,
                          (first + i) * call.shape.conv_channels + channel,
                          filter.take(window, opening[i]));
        if (end - (MAX_TAPS - 1) + i >= 0)
            moved.slide(closing[i]);
    }
    conv.keep(channel, moved);
    if (void *stored = conv.final_window(); stored && launch.speculates())
        for (int token = 1; token < min(length, call.longest); token++)
            store_element(stored, call.states.windows.dtype,
                          conv.place(call.shape.conv_width - 2 + token, channel),
                          load_element(tensor, first + token, source.offset));
    if (const Checkpoint checkpoint(launch, sequence); checkpoint.tokens > 0) {
        const Fetched<MAX_TAPS - 1> inputs = fetch_before(checkpoint.tokens);
        const int64_t own =
            offset_beside(checkpoint.offset, checkpoint.slot, call.states.windows.slot_bytes);
        Conv(launch, sequence, checkpoint.offset, own)
            .keep(channel, {inputs[2], inputs[1], inputs[0]});
    }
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

cudaError_t load_conv()
{
    for (const auto &kernels : CONVOLVE)
        if (const cudaError_t result = load_kernels({kernels[0], kernels[1]}))
            return result;
    return load_kernels({conv_boundaries});
}

void run_conv(Queue &queue, Launch &launch)
{
    advance &call = launch.call;
    const recurd_dtype dtype = call.inputs[OP_Q].dtype;
    const int channels = call.shape.conv_width ? call.shape.conv_channels : 0;
    if (channels && call.tokens > 0 && call.longest >= MAX_TAPS) {
        const bool fours = comes_in_fours(launch);
        const dim3 blocks(divide_up<int64_t>(call.tokens, STRIP),
                          divide_up(channels, THREADS * (fours ? 4 : 1)));
        queue.launch(CONVOLVE[dtype][fours], blocks, THREADS, 0, launch);
    }
    const int threads = std::max({channels, call.shape.spare_bytes / 8, 1});
    queue.launch(conv_boundaries, dim3(call.sequences, divide_up(threads, THREADS)), THREADS, 0,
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

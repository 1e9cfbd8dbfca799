// Chains the summaries of segment.cuh in fp32, which gives every segment its true start.
#include "kernels/cuda/backward/segment.cuh"

namespace recurd::gradients
{
namespace
{

constexpr int CORRECTED_COLUMNS = 8;
constexpr int ROUND = 64; // channels whose weights are fetched together

// A block chains eight columns of one head in one direction, a channel to a thread.
__global__ void __launch_bounds__(OP_MAX_HEAD_DIM, 1) correct(const __grid_constant__ Pass pass)
{
    using Columns = Neighbours<float, CORRECTED_COLUMNS>;
    __shared__ Columns carried[OP_MAX_HEAD_DIM];
    const backward_call &call = pass.call;
    const unsigned bands = divide_up(call.shape.value_dim, CORRECTED_COLUMNS),
                   matrix = blockIdx.x / 2 / bands;
    const int sequence = matrix / call.shape.value_heads, head = matrix % call.shape.value_heads;
    const int first_column = blockIdx.x / 2 % bands * CORRECTED_COLUMNS, channel = threadIdx.x,
              pitch = pass.parts * BLOCK;
    const int columns = channel < call.shape.key_dim ? call.shape.value_dim - first_column : 0;
    const bool backwards = blockIdx.x % 2;
    await_earlier_kernels();
    if (pass.is_exact(sequence, head))
        return;
    const float *start = backwards ? call.d_final : call.initial;
    Columns own{};
#pragma unroll
    for (int j = 0; j < CORRECTED_COLUMNS; j++)
        if (start && j < columns)
            own.of[j] = start[state_index(&call, sequence, head, channel, first_column + j)];
    for (int done = 0; done < pass.segments; done++) {
        const int segment = backwards ? pass.segments - 1 - done : done;
        float *cut = cut_column(pass, matrix, segment, backwards, first_column) + channel;
        __syncthreads();
        carried[channel] = own;
        __syncthreads();
#pragma unroll
        for (int j = 0; j < CORRECTED_COLUMNS; j++)
            own.of[j] = j < columns ? cut[j * pitch] : 0;
#pragma unroll
        for (int j = 0; j < CORRECTED_COLUMNS; j++)
            if (j < columns)
                cut[j * pitch] = carried[channel].of[j];
        if (columns == 0 || done + 1 == pass.segments)
            continue;
        const float *map = cut_column(pass, matrix, segment, MAP, backwards ? pitch : 0) + channel;
#pragma unroll 1
        for (int first = 0; first < call.shape.key_dim; first += ROUND) {
            float weights[ROUND];
#pragma unroll
            for (int i = 0; i < ROUND; i++)
                weights[i] =
                    map[min(first + i, call.shape.key_dim - 1) * pitch]; // past K, `carried` is 0
#pragma unroll
            for (int i = 0; i < ROUND; i++) {
                const Columns other = carried[first + i];
#pragma unroll
                for (int j = 0; j < CORRECTED_COLUMNS; j++)
                    own.of[j] += weights[i] * other.of[j];
            }
        }
    }
}

} // namespace

void correct_segments(Queue &queue, const Pass &pass)
{
    const op_shape &shape = pass.call.shape;
    const unsigned blocks =
        2 * pass.call.sequences * shape.value_heads * divide_up(shape.value_dim, CORRECTED_COLUMNS);
    queue.launch(correct, blocks, pass.parts * BLOCK, 0, pass);
}

} // namespace recurd::gradients

// Chains the summaries of segment.cuh in fp32, which gives every segment its true start.
#include "kernels/cuda/backward/segment.cuh"

namespace recurd::gradients
{
namespace
{

constexpr int OWN_COLUMNS = 8, CORRECTED_COLUMNS = 2 * OWN_COLUMNS;
constexpr int ROUND = 64; // channels whose weights are fetched together

using Columns = Neighbours<float, OWN_COLUMNS>;

// own += M carried, for two channels. `map` leads to their weights of the first carried one.
DEVICE void add_mapped(Columns (&own)[2], const float *map, int pitch, const Columns *carried,
                       int key_dim)
{
#pragma unroll 1
    for (int first = 0; first < key_dim; first += ROUND) {
        float2 weights[ROUND];
#pragma unroll
        for (int i = 0; i < ROUND; i++) // past K, `carried` is 0
            weights[i] =
                *reinterpret_cast<const float2 *>(map + min(first + i, key_dim - 1) * pitch);
#pragma unroll
        for (int i = 0; i < ROUND; i++) {
            const Columns other = carried[first + i];
#pragma unroll
            for (int j = 0; j < OWN_COLUMNS; j++) {
                own[0].of[j] += weights[i].x * other.of[j];
                own[1].of[j] += weights[i].y * other.of[j];
            }
        }
    }
}

// A block chains 16 columns of one head in one direction. A thread has two channels of eight of
// them.
__global__ void __launch_bounds__(OP_MAX_HEAD_DIM, 1) correct(const __grid_constant__ Pass pass)
{
    __shared__ Columns halves[2][OP_MAX_HEAD_DIM];
    const backward_call &call = pass.call;
    const unsigned bands = divide_up(call.shape.value_dim, CORRECTED_COLUMNS),
                   matrix = blockIdx.x / 2 / bands;
    const int sequence = matrix / call.shape.value_heads, head = matrix % call.shape.value_heads;
    const int pitch = pass.parts * BLOCK, half = 2 * threadIdx.x / pitch,
              channel = 2 * threadIdx.x % pitch;
    const int first_column = blockIdx.x / 2 % bands * CORRECTED_COLUMNS + half * OWN_COLUMNS;
    const bool backwards = blockIdx.x % 2;
    Columns *carried = halves[half], own[2] = {}, next[2] = {};
    const auto for_each_element = [&](auto visit) {
#pragma unroll
        for (int i = 0; i < 2; i++)
#pragma unroll
            for (int j = 0; j < OWN_COLUMNS; j++)
                if (channel + i < call.shape.key_dim && first_column + j < call.shape.value_dim)
                    visit(i, j);
    };
    await_earlier_kernels();
    if (const float *start = backwards ? call.d_final : call.initial)
        for_each_element([&](int i, int j) {
            own[i].of[j] = start[state_index(&call, sequence, head, channel + i, first_column + j)];
        });
    for (int done = 0; done < pass.segments; done++) {
        const int segment = backwards ? pass.segments - 1 - done : done;
        float *cut = cut_column(pass, matrix, segment, backwards, first_column) + channel;
        __syncthreads();
        carried[channel] = own[0];
        carried[channel + 1] = own[1];
        __syncthreads();
        for_each_element([&](int i, int j) { next[i].of[j] = cut[j * pitch + i]; });
        if (done + 1 < pass.segments)
            add_mapped(next,
                       cut_column(pass, matrix, segment, MAP, backwards ? pitch : 0) + channel,
                       pitch, carried, call.shape.key_dim);
        for_each_element([&](int i, int j) {
            cut[j * pitch + i] = own[i].of[j];
            own[i].of[j] = next[i].of[j];
        });
    }
}

} // namespace

void correct_segments(Queue &queue, const Pass &pass)
{
    const op_shape &shape = pass.call.shape;
    const unsigned blocks =
        2 * pass.call.sequences * shape.value_heads * divide_up(shape.value_dim, CORRECTED_COLUMNS);
    launch_large(queue, correct, blocks, pass.parts * BLOCK, 0, pass);
}

} // namespace recurd::gradients

// The decode kernel: an engine's steps on [V, K] states, of up to 8 rows with a gate per head.
//
// A block stages the inputs of a key head once (vector.cuh), and its warps then take tiles of 16
// columns of the state (tile.cuh), each on its own and with the next tile on its way. Without a
// ring a tile is updated and stored. With one it is only read, and the rows are appended to the
// ring (block_ring.cuh); when that is full, the tile is folded and stored first.
#include "kernels/cuda/decode/decoder.cuh"
#include "kernels/cuda/decode/entry.cuh"
#include "kernels/cuda/decode/staging.cuh"

#include <cstddef>

namespace recurd
{
namespace decode
{
namespace
{

// The grid has bands, groups of heads and sequences.
template <class Element, class T>
__global__ void __launch_bounds__(MOST_WARPS *WARP, 1)
    decode_steps(const __grid_constant__ Params params, const __grid_constant__ Launch launch)
{
    const Part part(params, launch.call.shape);
    if (int((blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x) < params.early_blocks)
        prefetch_start<Element>(params, launch.call.shape, part,
                                params.first_sequence + blockIdx.z);
    await_earlier_kernels();
    const Sequence sequence(params);
    if (__builtin_expect(sequence.is_padding(params), false)) {
        Notes own{part, sequence};
        return Decoder<Element, T>(params, launch, own).clear_outputs();
    }
    __shared__ Notes notes;
    stage_inputs<Element, T>(params, launch.call, part, sequence, notes);
    Decoder<Element, T>(params, launch, notes).run();
}

// By the type of the state, and by that of the inputs.
template <class Element>
constexpr void (*BY_INPUTS[3])(Params, Launch) = {
    decode_steps<Element, float>, decode_steps<Element, half>, decode_steps<Element, bf16>};

void (*const *const KERNELS[3])(Params, Launch) = {BY_INPUTS<float>, BY_INPUTS<half>,
                                                   BY_INPUTS<bf16>};

size_t most_dynamic_bytes(const gpu_device &gpu)
{
    return gpu.most_shared_bytes - divide_up<size_t>(sizeof(Notes), 128) * 128;
}

// Blocks that share a window count their arrivals in the ring, and keep it from their registers.
bool can_share_window(const Call &call)
{
    return call.states.ring && call.options.householders == 1 &&
           call.speculation == ADVANCE_CERTAIN;
}

// For each processor. With a ring a block ends on work without loads, so the widest need more
// waves.
constexpr int BLOCKS_TO_FILL = 3, BLOCKS_FOR_WIDEST = 12;

// Of the state. More would keep a block's tail waiting; fewer would leave too few tiles on their
// way.
constexpr int BYTES_PER_WARP = 16 << 10;

// How the heads are shared out. Large blocks stage a key head's inputs less often, so they shrink
// only until they fill the card, and not at all if they could then not convolve.
struct Geometry {
    int heads = 1;
    int column_bits = __builtin_ctz(NARROW);
    dim3 blocks;

    Geometry(const gpu_device &gpu, const Call &call)
    {
        const op_shape &shape = call.shape;
        const int group = shape.value_heads / shape.key_heads;
        while (1 << column_bits < std::min(shape.value_dim, MOST_COLUMNS))
            column_bits++;
        if (shape.value_dim == 1 << column_bits)
            heads = MOST_COLUMNS >> column_bits;
        const bool may_shrink = shape.conv_width == 0 || can_share_window(call);
        for (;; heads > 1 ? heads-- : column_bits--) {
            if (group % heads != 0)
                continue;
            blocks = dim3(divide_up(shape.value_dim, 1 << column_bits), shape.value_heads / heads,
                          call.sequences);
            const int columns = heads << column_bits;
            const int enough = columns > K && call.states.ring ? BLOCKS_FOR_WIDEST : BLOCKS_TO_FILL;
            if (!may_shrink || columns <= FEWEST_WARPS * TILE_COLUMNS ||
                count() >= enough * gpu.base.info.processors)
                break;
        }
    }

    int64_t count() const
    {
        return int64_t(blocks.x) * blocks.y * blocks.z;
    }

    int readers(const op_shape &shape) const
    {
        return blocks.x * blocks.y / shape.key_heads;
    }
};

// Whether every fourth element is aligned to four of them.
bool has_quads(const void *data, recurd_dtype dtype, int64_t stride = 0, int64_t slot_bytes = 0)
{
    return (uintptr_t(data) | slot_bytes) % (4 * element_bytes(dtype)) == 0 && stride % 4 == 0;
}

bool has_quads_of(const Call &call, std::initializer_list<op_input> inputs)
{
    return std::all_of(inputs.begin(), inputs.end(), [&](op_input input) {
        const advance_tensor &tensor = call.inputs[input];
        return !tensor.data || (tensor.dtype == call.inputs[OP_Q].dtype &&
                                has_quads(tensor.data, tensor.dtype, tensor.token_stride));
    });
}

void list_vectors(Params &params, const Launch &launch)
{
    const Call &call = launch.call;
    const auto add = [&](op_input input, int offset, int row, size_t place, int first = 0) {
        const advance_tensor &tensor = call.inputs[input];
        params.sources[params.vectors++] = {
            in_slot(tensor.data, offset * element_bytes(tensor.dtype)),
            tensor.token_stride,
            launch.first_channels[input] + offset,
            int(row * sizeof(StagedRow) + place),
            first,
            input};
    };
    add(OP_Q, 0, params.per_token - 1, offsetof(StagedRow, q));
    for (int row = 0; row < params.per_token; row++) {
        add(OP_K, row * call.shape.key_heads * call.shape.key_dim, row, offsetof(StagedRow, k));
        for (int first = 0; first < params.heads << params.column_bits; first += K)
            add(OP_V, row * call.shape.value_heads * call.shape.value_dim + first, row,
                offsetof(StagedRow, v) + first * sizeof(float), first);
    }
}

Params describe(const gpu_device &gpu, const Launch &launch, const Geometry &geometry)
{
    const Call &call = launch.call;
    const advance_states &states = call.states;
    Params params{};
    params.heads = geometry.heads;
    params.column_bits = geometry.column_bits;
    params.readers = geometry.readers(call.shape);
    params.group = launch.group;
    params.group_inverse = launch.group_inverse;
    params.early_blocks = MOST_WARPS / FEWEST_WARPS * gpu.base.info.processors;
    params.longest = call.longest;
    params.per_token = call.options.householders;
    params.ring_offset = int(most_rows(call) * sizeof(StagedRow));
    params.buffers_offset =
        divide_up<int>(params.ring_offset + (states.ring ? sizeof(RingCopy) : 0), 128) * 128;
    params.slots_stride = states.slots_stride;
    params.slot_count = states.slot_count;
    params.null_slot = states.null_slot;
    params.slots = states.slots;
    params.cu_seqlens = call.shortest == call.longest ? nullptr : call.cu_seqlens;
    params.accepted = states.accepted;
    params.has_initial = states.has_initial;
    params.initial = states.initial;
    params.final = states.final;
    params.slot_bytes = states.slot_bytes;
    params.rings = states.ring;
    params.ring_slot_bytes = states.ring_slot_bytes ? states.ring_slot_bytes : states.slot_bytes;
    params.windows =
        launch.fuses_conv && call.shape.conv_width > 0 ? states.windows.final : nullptr;
    params.window_slot_bytes =
        states.windows.slot_bytes ? states.windows.slot_bytes : states.slot_bytes;
    params.window_row_stride = states.windows.row_stride;
    params.weights = call.inputs[OP_CONV_WEIGHT].data;
    params.biases = call.inputs[OP_CONV_BIAS].data;
    params.output = call.output;
    params.scale = call.options.scale;
    params.delta = call.delta;
    params.normalises = call.options.qk_l2norm;
    params.defers = launch.defers;
    params.staggers = call.sequences > RING_ENTRIES;
    params.speculates = launch.speculates();
    params.finishes = finishes_outputs(call);
    params.reports = call.non_finite || states.progress || call.inputs[OP_SPARE].data;
    list_vectors(params, launch);
    return params;
}

} // namespace
} // namespace decode

using namespace decode;

cudaError_t load_decode(const gpu_device &gpu)
{
    for (const auto *kernels : KERNELS)
        if (const cudaError_t result =
                load_kernels({kernels[0], kernels[1], kernels[2]}, most_dynamic_bytes(gpu)))
            return result;
    return cudaSuccess;
}

// A convolution that is not fused leaves aligned inputs.
bool can_decode(const Call &call)
{
    const advance_states &states = call.states;
    return states.v_first && suits_ring(call) && call.tokens > 0 &&
           most_rows(call) <= MOST_DEFERRED_ROWS && !call.chunk_states && !call.kept &&
           call.speculation != ADVANCE_SLOT_PER_TOKEN && !states.slot_offsets &&
           (!states.ring || states.final) &&
           (call.shape.conv_width > 0 || has_quads_of(call, {OP_Q, OP_K, OP_V}));
}

bool decode_can_convolve(const gpu_device &gpu, const Call &call)
{
    const advance_windows &windows = call.states.windows;
    if (call.shape.conv_width == 0)
        return true;
    return call.shape.conv_width == MAX_TAPS &&
           has_quads_of(call, {OP_Q, OP_K, OP_V, OP_CONV_WEIGHT, OP_CONV_BIAS}) &&
           call.states.initial && windows.final && windows.final == windows.initial &&
           windows.channel_stride == 1 && windows.dtype == call.inputs[OP_Q].dtype &&
           has_quads(windows.final, windows.dtype, windows.row_stride, windows.slot_bytes) &&
           (can_share_window(call) || Geometry(gpu, call).readers(call.shape) == 1);
}

// Where blocks are few, each has more warps, up to one for each tile.
void run_decode(Queue &queue, const Launch &launch)
{
    const Call &call = launch.call;
    const Geometry geometry(queue.gpu, call);
    Params params = describe(queue.gpu, launch, geometry);
    const auto shared_bytes = [&](int warps) {
        return size_t(params.buffers_offset) +
               warps * K * TILE_COLUMNS * element_bytes(call.shape.state_type);
    };
    const int columns = params.heads << params.column_bits;
    const auto wants_more = [&](int warps) {
        return 2 * warps * geometry.count() <= MOST_WARPS * queue.gpu.base.info.processors ||
               columns * K * int(element_bytes(call.shape.state_type)) > warps * BYTES_PER_WARP;
    };
    int warps = FEWEST_WARPS;
    while (wants_more(warps) && 2 * warps * TILE_COLUMNS <= columns &&
           shared_bytes(2 * warps) <= most_dynamic_bytes(queue.gpu))
        warps *= 2;
    for_each_grid(geometry.blocks, params.first_sequence, [&](dim3 grid) {
        queue.launch(KERNELS[call.shape.state_type][call.inputs[OP_Q].dtype], grid, warps * WARP,
                     shared_bytes(warps), params, launch);
    });
}

} // namespace recurd

// The decode kernel: an engine's steps on [V, K] states, of up to 8 rows with a gate per head.
//
// A block takes a band of a value head, and its warps take that in tiles of eight columns
// (tile.cuh). Without a ring a tile is updated and stored. With one it is only read, and the rows
// are appended to the ring (block_ring.cuh); when that is full, it is folded into the tiles first.
// The blocks of a key head count their arrivals in the ring, so only with one can they convolve.
#include "kernels/cuda/decode/decoder.cuh"
#include "kernels/cuda/decode/entry.cuh"

namespace recurd
{
namespace decode
{
namespace
{

// Of a processor. Updates by several rows take longer, so more of them must be under way.
HOST_DEVICE constexpr int resident_blocks(bool defers, bool is_one_row)
{
    return defers || is_one_row ? 4 : 6;
}

template <class Element, class T, bool DEFERS, bool ONE_ROW>
__global__ void __launch_bounds__(THREADS, resident_blocks(DEFERS, ONE_ROW))
    decode_steps(const __grid_constant__ Params params)
{
    Decoder<Element, T, DEFERS, ONE_ROW>(params).run();
}

using DecodeKernel = void (*)(Params);

// By whether it defers, and whether each sequence goes on by one row.
template <class Element, class T>
constexpr DecodeKernel VARIANTS[] = {
    decode_steps<Element, T, false, false>, decode_steps<Element, T, false, true>,
    decode_steps<Element, T, true, false>, decode_steps<Element, T, true, true>};

// By the type of the state, and by that of the inputs.
const DecodeKernel *const KERNELS[3][3] = {
    {VARIANTS<float, float>, VARIANTS<float, half>, VARIANTS<float, bf16>},
    {VARIANTS<half, float>, VARIANTS<half, half>, VARIANTS<half, bf16>},
    {VARIANTS<bf16, float>, VARIANTS<bf16, half>, VARIANTS<bf16, bf16>}};

// So much of the states is sent to L2 before the kernel ahead has ended. Without a ring, the blocks
// then stay that far ahead of themselves.
constexpr int AHEAD_BYTES = 8 << 20;

// Without a ring, memory is fastest if few bytes are between their load and their store.
constexpr int UPDATED_BYTES = 16 << 10; // by a block

// How the states are shared out. With a ring, a block has more work on q and k, so it takes a whole
// head. Only those of the last wave are halved, since the card idles while they end.
struct Geometry {
    int columns = K;
    int halved = 0; // sequences
    int resident;
    dim3 blocks;

    Geometry(const gpu_device &gpu, const Call &call, bool is_one_row)
        : resident(resident_blocks(call.states.ring, is_one_row))
    {
        const op_shape &shape = call.shape;
        const bool defers = call.states.ring;
        const int processors = gpu.base.info.processors;
        const auto bands = [&] { return divide_up(shape.value_dim, columns); };
        const auto is_too_wide = [&] {
            return columns >= 2 * shape.value_dim ||
                   2 * int64_t(call.sequences) * shape.value_heads * bands() < 3 * processors ||
                   (!defers && columns * column_bytes(shape) > UPDATED_BYTES);
        };
        while (columns > (defers ? 2 * NARROW : NARROW) && is_too_wide())
            columns /= 2;
        if (defers)
            halved = std::min(call.sequences,
                              divide_up(resident * processors, shape.value_heads * bands()));
        blocks = dim3(bands(), shape.value_heads, call.sequences + halved);
    }

    // A block asks for so much that no more than `resident` share a processor. If each could have
    // its own, it is two: those that start while the kernel ahead still runs would crowd together.
    size_t least_shared_bytes(const gpu_device &gpu) const
    {
        const bool is_sparse = int64_t(blocks.x) * blocks.y * blocks.z <= gpu.base.info.processors;
        return gpu.most_shared_bytes / ((is_sparse ? 2 : resident) + 1) + 1024;
    }

    static int column_bytes(const op_shape &shape)
    {
        return shape.key_dim * element_bytes(shape.state_type);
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

Source source_of(const advance_tensor &tensor, int step_stride = 0)
{
    return {tensor.data, tensor.token_stride, step_stride, tensor.dtype};
}

GateParams describe_gates(const Call &call)
{
    const op_options &options = call.options;
    const auto parameter = [&](op_input input) {
        return Source{call.inputs[input].data, 0, 0, call.inputs[input].dtype};
    };
    GateParams gates{};
    gates.softplus = options.gate_in_kernel || options.dt_softplus;
    gates.step_gate = call.step_gate;
    gates.has_log_rate = options.gate_in_kernel;
    gates.sources[GATE] = source_of(call.inputs[OP_G]);
    gates.sources[BETA] = source_of(call.inputs[OP_BETA], call.shape.value_heads);
    gates.sources[BIAS] = gates.softplus || gates.step_gate ? parameter(OP_DT_BIAS) : Source{};
    gates.sources[RATE] = parameter(gates.has_log_rate ? OP_A_LOG : OP_RATE);
    gates.dt_min = options.dt_min;
    gates.dt_max = options.dt_max;
    if (options.beta_sigmoid && call.inputs[OP_BETA].data)
        gates.beta_limit = options.allow_neg_eigval + 1;
    return gates;
}

Params describe(const Launch &launch, const Geometry &geometry)
{
    const Call &call = launch.call;
    const op_shape &shape = call.shape;
    const advance_states &states = call.states;
    Params params{};
    params.slots = states.slots;
    params.cu_seqlens = call.shortest == call.longest ? nullptr : call.cu_seqlens;
    params.accepted = states.accepted;
    params.has_initial = states.has_initial;
    params.initial = states.initial;
    params.final = states.final;
    params.slot_bytes = states.slot_bytes;
    params.output = call.output;
    params.columns = geometry.columns;
    params.first_halved = call.sequences - geometry.halved;
    params.sequences = call.sequences;
    params.ahead = int(divide_up<int64_t>(
        AHEAD_BYTES, int64_t(shape.value_heads) * shape.value_dim * Geometry::column_bytes(shape)));
    params.tiles_offset = int(most_rows(call) * sizeof(StagedRow) +
                              (states.ring ? RING_ENTRIES * geometry.columns * sizeof(float) : 0));
    params.slots_stride = states.slots_stride;
    params.slot_count = states.slot_count;
    params.null_slot = states.null_slot;
    params.longest = call.longest;
    params.per_token = call.options.householders;
    params.group_inverse = launch.group_inverse;
    params.scale = call.options.scale;
    params.delta = call.delta;
    params.normalises = call.options.qk_l2norm;
    params.speculates = launch.speculates();
    params.finishes = finishes_outputs(call);
    params.shape = shape;
    params.vectors[OP_Q] = source_of(call.inputs[OP_Q]);
    params.vectors[OP_K] = source_of(call.inputs[OP_K], shape.key_heads * shape.key_dim);
    params.vectors[OP_V] = source_of(call.inputs[OP_V], shape.value_heads * shape.value_dim);
    params.gates = describe_gates(call);

    params.rings = states.ring;
    params.ring_slot_bytes = states.ring_slot_bytes ? states.ring_slot_bytes : states.slot_bytes;
    params.windows = launch.fuses_conv && shape.conv_width > 0 ? states.windows.final : nullptr;
    params.window_slot_bytes =
        states.windows.slot_bytes ? states.windows.slot_bytes : states.slot_bytes;
    params.weights = call.inputs[OP_CONV_WEIGHT].data;
    params.biases = call.inputs[OP_CONV_BIAS].data;
    std::copy_n(launch.first_channels, OP_V + 1, params.first_channels);
    params.window_row_stride = states.windows.row_stride;
    params.group = launch.group;
    params.staggers = call.sequences > RING_ENTRIES;
    params.skip = call.inputs[OP_SKIP];
    params.z = call.inputs[OP_Z];
    return params;
}

} // namespace
} // namespace decode

using namespace decode;

cudaError_t load_decode(const gpu_device &gpu)
{
    for (const auto &by_inputs : KERNELS)
        for (const DecodeKernel *kernels : by_inputs)
            if (const cudaError_t result =
                    load_kernels({kernels[0], kernels[1], kernels[2], kernels[3]},
                                 gpu.most_shared_bytes - sizeof(RingCopy)))
                return result;
    return cudaSuccess;
}

// Only the daemon, whose states are [K, V], has a slot table, progress records, flags and spare
// bytes. A convolution that is not fused leaves aligned inputs.
bool can_decode(const Call &call)
{
    const advance_states &states = call.states;
    return states.v_first && suits_ring(call) && call.tokens > 0 &&
           most_rows(call) <= MOST_DEFERRED_ROWS && !call.chunk_states && !call.kept &&
           call.speculation != ADVANCE_SLOT_PER_TOKEN && (!states.ring || states.final) &&
           !states.slot_offsets && !states.progress && !call.non_finite &&
           !call.inputs[OP_SPARE].data &&
           (call.shape.conv_width > 0 || has_quads_of(call, {OP_Q, OP_K, OP_V}));
}

bool decode_can_convolve(const Call &call)
{
    const advance_windows &windows = call.states.windows;
    if (call.shape.conv_width == 0)
        return true;
    return call.states.ring && call.options.householders == 1 &&
           call.shape.conv_width == MAX_TAPS &&
           has_quads_of(call, {OP_Q, OP_K, OP_V, OP_CONV_WEIGHT, OP_CONV_BIAS}) &&
           call.states.initial && windows.final && windows.final == windows.initial &&
           windows.channel_stride == 1 && windows.dtype == call.inputs[OP_Q].dtype &&
           has_quads(windows.final, windows.dtype, windows.row_stride, windows.slot_bytes);
}

void run_decode(Queue &queue, const Launch &launch)
{
    const Call &call = launch.call;
    const advance_states &states = call.states;
    const bool defers = states.ring;
    const bool is_one_row = call.shortest == 1 && most_rows(call) == 1 && states.initial &&
                            !states.has_initial && !states.accepted && !launch.speculates();
    const Geometry geometry(queue.gpu, call, is_one_row);
    Params params = describe(launch, geometry);
    const DecodeKernel kernel =
        KERNELS[call.shape.state_type][call.inputs[OP_Q].dtype][2 * defers + is_one_row];
    const size_t used_bytes =
        params.tiles_offset + std::min(geometry.columns, tiles_ahead(is_one_row) * NARROW) * K *
                                  element_bytes(call.shape.state_type);
    const size_t shared_bytes = std::max(used_bytes, geometry.least_shared_bytes(queue.gpu));
    for_each_grid(geometry.blocks, params.first_layer, [&](dim3 grid) {
        queue.launch(kernel, grid, decode::THREADS, shared_bytes, params);
    });
}

} // namespace recurd

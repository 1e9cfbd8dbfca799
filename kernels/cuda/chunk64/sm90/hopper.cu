// The Hopper kernel's entry points and tensor maps. pipeline.cuh explains its roles.
#include "kernels/cuda/chunk64/sm90/additive.cuh"
#include "kernels/cuda/chunk64/sm90/advance.cuh"
#include "kernels/cuda/chunk64/sm90/prepare.cuh"
#include "kernels/cuda/primitives/kernels.cuh"

namespace recurd
{
namespace hopper
{
namespace
{

template <bool HAS_DELTA>
DEVICE void set_up(const Maps &maps, Shared &shared)
{
    if (threadIdx.x < STAGES) {
        Notes &notes = shared.notes[threadIdx.x];
        notes.loaded.init(1);
        notes.weighed.init(4);
        notes.ready.init(HAS_DELTA ? INVERTING_WARPS : 4);
        notes.announced.init(1);
        notes.scaled.init(1);
        notes.released.init(4 * ADVANCING_GROUPS<HAS_DELTA>);
    }
    if (threadIdx.x == WARP)
        for (const CUtensorMap *map : {&maps.k, &maps.q, &maps.v, &maps.o})
            prefetch_map(*map);
    for (Tiles &tiles : shared.tiles) {
        if (HAS_DELTA)
            tiles.t.clear(threadIdx.x, THREADS<HAS_DELTA>);
        tiles.p.clear(threadIdx.x, THREADS<HAS_DELTA>);
    }
    fence_for_async_reads();
    __syncthreads();
    await_earlier_kernels();
}

// The four groups share 512 registers a thread.
template <class T, bool OUTPUTS>
DEVICE void run_delta_roles(const Launch &launch, const Maps &maps, Shared &shared)
{
    const int group = warp_index() / 4, warp = warp_index() % 4;
    if (group < PANELS) {
        wgmma::take_registers<176>();
        AdvanceRole<T, true, OUTPUTS>(launch, maps, shared, group, warp).run();
    } else if (group == PANELS) {
        wgmma::give_up_registers<96>();
        weigh_role<T, OUTPUTS>(launch, shared, warp);
    } else {
        wgmma::give_up_registers<64>();
        if (warp == 3) // it shares a scheduler with the warp that has the most to weigh
            load_role<OUTPUTS>(launch, maps, shared);
        else
            invert_role<T>(shared, warp + 1);
    }
}

// The three groups share 504.
template <class T, bool OUTPUTS>
DEVICE void run_additive_roles(const Launch &launch, const Maps &maps, Shared &shared)
{
    static_assert(STAGES == 3, "a scaling warp for each");
    const int group = warp_index() / 4, warp = warp_index() % 4;
    if (group == 0) {
        wgmma::take_registers<248>();
        AdvanceRole<T, false, OUTPUTS>(launch, maps, shared, 0, warp).run();
    } else {
        wgmma::give_up_registers<128>();
        if (group == 1)
            additive::weigh_role<T, OUTPUTS>(shared, warp);
        else if (warp == 3) // it shares a scheduler with the warp that has the most to weigh
            additive::announce_role<OUTPUTS>(launch, maps, shared);
        else
            additive::scale_role<T>(launch, shared.notes[warp]);
    }
}

template <class T, bool HAS_DELTA, bool OUTPUTS>
__global__ void __launch_bounds__(THREADS<HAS_DELTA>, 1)
    chunked(const __grid_constant__ Launch launch, const __grid_constant__ Maps maps)
{
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    extern __shared__ __align__(1024) unsigned char memory[];
    Shared &shared = *reinterpret_cast<Shared *>(memory);
    set_up<HAS_DELTA>(maps, shared);
    if constexpr (HAS_DELTA)
        run_delta_roles<T, OUTPUTS>(launch, maps, shared);
    else
        run_additive_roles<T, OUTPUTS>(launch, maps, shared);
#else
    __trap(); // hopper_objection() keeps other cards away
#endif
}

// By fp16 or not, and by outputs or not.
template <bool HAS_DELTA>
constexpr void (*VARIANTS[2][2])(Launch, Maps) = {
    {chunked<bf16, HAS_DELTA, false>, chunked<bf16, HAS_DELTA, true>},
    {chunked<half, HAS_DELTA, false>, chunked<half, HAS_DELTA, true>}};

// The axes are explained at TokenSpan.
cudaError_t map_tokens(const gpu_device &gpu, CUtensorMap &map, const void *data,
                       int64_t token_stride, int columns, int tokens)
{
    const cuuint64_t row_bytes = 2 * (tokens > 1 ? token_stride : columns);
    const cuuint64_t sizes[] = {cuuint64_t(columns), TokenSpan::DEPTH, cuuint64_t(tokens) + 1,
                                TokenSpan::DEPTH + 1};
    const cuuint64_t strides[] = {row_bytes, row_bytes, TokenSpan::STRIDE_MODULUS - row_bytes};
    const cuuint32_t box[] = {Panel::SIDE, CHUNK, 1, 1}, steps[] = {1, 1, 1, 1};
    const CUresult result = gpu.driver.encode_tensor_map(
        &map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, const_cast<void *>(data), sizes, strides, box,
        steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
        CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

template <bool HAS_DELTA>
cudaError_t load(const gpu_device &)
{
    const auto &variants = VARIANTS<HAS_DELTA>;
    return load_kernels({variants[0][0], variants[0][1], variants[1][0], variants[1][1]},
                        sizeof(Shared));
}

template <bool HAS_DELTA>
int slices(const Launch &launch)
{
    return HAS_DELTA ? 1 : launch.slices();
}

template <bool HAS_DELTA>
int workers(const gpu_device &gpu, const Launch &launch)
{
    return gpu.base.info.processors / slices<HAS_DELTA>(launch);
}

template <bool HAS_DELTA>
void run(Queue &queue, const Launch &launch)
{
    const advance &call = launch.call;
    const op_shape &shape = call.shape;
    if (call.tokens == 0) // there may be no tensors to map, and the states only need copying
        return family_of(ADVANCE_KERNEL_PORTABLE, shape).run(queue, launch);
    const int keys = shape.key_heads * DIM, values = shape.value_heads * shape.value_dim;
    Maps maps{};
    const auto map_input = [&](CUtensorMap &map, op_input input, int columns) {
        if (const advance_tensor &tensor = call.inputs[input]; tensor.data)
            queue.note(
                map_tokens(queue.gpu, map, tensor.data, tensor.token_stride, columns, call.tokens));
    };
    map_input(maps.q, OP_Q, keys);
    map_input(maps.k, OP_K, keys);
    map_input(maps.v, OP_V, values);
    map_input(maps.z, OP_Z, values);
    queue.note(map_tokens(queue.gpu, maps.o, call.output, values, values, call.tokens));
    queue.launch(VARIANTS<HAS_DELTA>[call.inputs[OP_Q].dtype == RECURD_F16][launch.has_outputs()],
                 dim3(launch.workers, slices<HAS_DELTA>(launch)), THREADS<HAS_DELTA>,
                 sizeof(Shared), launch, maps);
}

const char *shape_objection(const gpu_device &gpu, const op_shape &shape)
{
    if (!gpu.runs_hopper)
        return "it needs a Hopper card and a build for sm_90a";
    if (is_plain_delta_rule(shape))
        return shape.key_dim == DIM && shape.value_dim == DIM ? nullptr
                                                              : "it takes only K = V = 128";
    if ((shape.kind != OP_SIMPLE_GLA && shape.kind != OP_MAMBA2) || shape.state_type != RECURD_F32)
        return "it takes only gated_delta_rule, simple_gla and mamba2, with an fp32 state";
    return shape.key_dim == DIM && shape.value_dim % SLICE == 0
               ? nullptr
               : "it takes only K = 128, with V a multiple of 64";
}

} // namespace
} // namespace hopper

const Family HOPPER_DELTA = {hopper::load<true>, hopper::workers<true>, hopper::run<true>};

// Its chunks take about a third of the time.
const Family HOPPER_ADDITIVE = {hopper::load<false>, hopper::workers<false>, hopper::run<false>,
                                3 * STAGES_COST};

bool hopper_is_built()
{
    return RECURD_WITH_HOPPER;
}

bool hopper_takes(const gpu_device &gpu, const op_shape &shape)
{
    return !hopper::shape_objection(gpu, shape);
}

const char *hopper_objection(const gpu_device &gpu, const advance &call)
{
    if (const char *cause = hopper::shape_objection(gpu, call.shape))
        return cause;
    uintptr_t addresses = reinterpret_cast<uintptr_t>(call.output);
    for (const op_input input : {OP_Q, OP_K, OP_V, OP_Z})
        addresses |= reinterpret_cast<uintptr_t>(call.inputs[input].data) |
                     (call.tokens > 1 ? 2 * call.inputs[input].token_stride : 0);
    return addresses % 16 ? "it needs each token of q, k, v, z and the output aligned to 16 bytes"
                          : nullptr;
}

} // namespace recurd

// The Hopper kernel's entry points and tensor maps. hopper_pipeline.cuh explains its roles.
#include "kernels/cuda/hopper_advance.cuh"
#include "kernels/cuda/hopper_prepare.cuh"
#include "kernels/cuda/kernels.cuh"

namespace recurd
{
namespace hopper
{
namespace
{

template <class T, bool OUTPUTS>
DEVICE void run_roles(const Launch &launch, const Maps &maps, Shared &shared)
{
    if (threadIdx.x < STAGES) {
        Notes &notes = shared.notes[threadIdx.x];
        notes.loaded.init(1);
        notes.weighed.init(4);
        notes.ready.init(INVERTING_WARPS);
        notes.released.init(4 * PANELS);
    }
    if (threadIdx.x == WARP)
        for (const CUtensorMap *map : {&maps.k, &maps.q, &maps.v, &maps.o})
            prefetch_map(*map);
    for (Tiles &tiles : shared.tiles) {
        tiles.t.clear(threadIdx.x, THREADS);
        tiles.p.clear(threadIdx.x, THREADS);
    }
    fence_for_async_reads();
    __syncthreads();
    await_earlier_kernels();

    // The four groups share 512 registers a thread.
    const int group = warp_index() / 4, warp = warp_index() % 4;
    if (group < PANELS) {
        wgmma::take_registers<176>();
        AdvanceRole<T, OUTPUTS>(launch, maps, shared, group, warp).run();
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

template <class T, bool OUTPUTS>
__global__ void __launch_bounds__(THREADS, 1)
    chunked(const __grid_constant__ Launch launch, const __grid_constant__ Maps maps)
{
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    extern __shared__ __align__(1024) unsigned char memory[];
    run_roles<T, OUTPUTS>(launch, maps, *reinterpret_cast<Shared *>(memory));
#else
    __trap(); // hopper_objection() keeps other cards away
#endif
}

// By fp16 or not, and by outputs or not.
void (*const VARIANTS[2][2])(Launch, Maps) = {{chunked<bf16, false>, chunked<bf16, true>},
                                              {chunked<half, false>, chunked<half, true>}};

// The axes are explained at TokenSpan.
cudaError_t map_tokens(const gpu_device &gpu, CUtensorMap &map, const void *data,
                       int64_t token_stride, int heads, int tokens)
{
    const cuuint64_t row_bytes = 2 * (tokens > 1 ? token_stride : int64_t(heads) * DIM);
    const cuuint64_t sizes[] = {cuuint64_t(heads) * DIM, TokenSpan::DEPTH, cuuint64_t(tokens) + 1,
                                TokenSpan::DEPTH + 1};
    const cuuint64_t strides[] = {row_bytes, row_bytes, TokenSpan::STRIDE_MODULUS - row_bytes};
    const cuuint32_t box[] = {Panel::SIDE, CHUNK, 1, 1}, steps[] = {1, 1, 1, 1};
    const CUresult result = gpu.driver.encode_tensor_map(
        &map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, const_cast<void *>(data), sizes, strides, box,
        steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
        CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t load(const gpu_device &)
{
    return load_kernels({VARIANTS[0][0], VARIANTS[0][1], VARIANTS[1][0], VARIANTS[1][1]},
                        sizeof(Shared));
}

int workers(const gpu_device &gpu, const Launch &)
{
    return gpu.base.info.processors;
}

void run(Queue &queue, const Launch &launch)
{
    const advance &call = launch.call;
    if (call.tokens == 0) // there may be no tensors to map, and the states only need copying
        return PORTABLE.run(queue, launch);
    Maps maps;
    const auto map_input = [&](CUtensorMap &map, op_input input, int heads) {
        const advance_tensor &tensor = call.inputs[input];
        queue.note(
            map_tokens(queue.gpu, map, tensor.data, tensor.token_stride, heads, call.tokens));
    };
    map_input(maps.q, OP_Q, call.shape.key_heads);
    map_input(maps.k, OP_K, call.shape.key_heads);
    map_input(maps.v, OP_V, call.shape.value_heads);
    queue.note(map_tokens(queue.gpu, maps.o, call.output, int64_t(call.shape.value_heads) * DIM,
                          call.shape.value_heads, call.tokens));
    queue.launch(VARIANTS[call.inputs[OP_Q].dtype == RECURD_F16][launch.has_outputs()],
                 launch.workers, THREADS, sizeof(Shared), launch, maps);
}

} // namespace
} // namespace hopper

const Family HOPPER = {hopper::load, hopper::workers, hopper::run};

bool hopper_is_built()
{
    return RECURD_WITH_HOPPER;
}

bool hopper_takes(const gpu_device &gpu, const op_shape &shape)
{
    return gpu.runs_hopper && is_plain_delta_rule(shape) && shape.key_dim == hopper::DIM &&
           shape.value_dim == hopper::DIM;
}

const char *hopper_objection(const gpu_device &gpu, const advance &call)
{
    if (!gpu.runs_hopper)
        return "it needs a Hopper card and a build for sm_90a";
    if (!is_plain_delta_rule(call.shape))
        return "it takes only gated_delta_rule, with an fp32 state";
    if (!hopper_takes(gpu, call.shape))
        return "it takes only K = V = 128";
    uintptr_t addresses = reinterpret_cast<uintptr_t>(call.output);
    for (const op_input input : {OP_Q, OP_K, OP_V})
        addresses |= reinterpret_cast<uintptr_t>(call.inputs[input].data) |
                     (call.tokens > 1 ? 2 * call.inputs[input].token_stride : 0);
    return addresses % 16 ? "it needs each token of q, k, v and the output aligned to 16 bytes"
                          : nullptr;
}

} // namespace recurd

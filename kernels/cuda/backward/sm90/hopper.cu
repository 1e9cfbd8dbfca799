// The three kernels of chunk.cuh's backward pass, each with and without a delta term.
#include "kernels/cuda/backward/sm90/chunks.cuh"
#include "kernels/cuda/backward/sm90/prepare.cuh"
#include "kernels/cuda/backward/sm90/scan.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define ON_HOPPER(...) __VA_ARGS__
#else
#define ON_HOPPER(...) __trap() // hopper_objection() keeps other cards away
#endif

namespace recurd::gradients
{
namespace sm90
{

template <class Memory>
DEVICE Memory *shared_memory()
{
    extern __shared__ __align__(1024) unsigned char memory[];
    return reinterpret_cast<Memory *>(memory);
}

template <bool DELTA>
__global__ void __launch_bounds__(THREADS, 4)
    prepare(const __grid_constant__ Pass pass, const __grid_constant__ Maps maps)
{
    ON_HOPPER(shared_memory<Preparation>()->run<DELTA>(pass, maps));
}

template <bool DELTA>
__global__ void __launch_bounds__(THREADS, 2)
    scan(const __grid_constant__ Pass pass, const __grid_constant__ Maps maps, bool summarises,
         int stages)
{
    ON_HOPPER(run_scan<DELTA>(pass, maps, summarises, shared_memory<ScanStage>(), stages));
}

template <bool DELTA>
__global__ void __launch_bounds__(CHUNK_THREADS, 1)
    differentiate(const __grid_constant__ Pass pass, const __grid_constant__ Maps maps)
{
    ON_HOPPER(run_chunks<DELTA>(pass, maps, *shared_memory<ChunkMemory>()));
}

} // namespace sm90

const size_t HOPPER_RECORD_BYTES = sizeof(sm90::ChunkRecord);

void differentiate_on_hopper(Queue &queue, const Pass &pass)
{
    using namespace sm90;
    const backward_call &call = pass.call;
    const int processors = queue.gpu.base.info.processors, sums = ChunkHeads::count(call);
    const Maps maps{{queue, call, &step_views::q},          {queue, call, &step_views::b},
                    {queue, call, &step_views::v},          {queue, call, &step_views::d_output},
                    {queue, call, &step_views::e},          {queue, call, &step_views::d_e},
                    {queue, call, &step_views::d_q, BLOCK}, {queue, call, &step_views::d_b, BLOCK}};
    launch_large(queue, call.delta ? prepare<true> : prepare<false>, sums, THREADS,
                 sizeof(Preparation), pass, maps);
    queue_scans(queue, pass, [&](int blocks, bool summarises) {
        const int stages = blocks <= processors ? MANY_STAGES : FEW_STAGES;
        launch_large(queue, call.delta ? scan<true> : scan<false>, blocks, THREADS,
                     stages * sizeof(ScanStage), pass, maps, summarises, stages);
    });
    launch_large(queue, call.delta ? differentiate<true> : differentiate<false>,
                 std::min(sums, processors), CHUNK_THREADS, sizeof(ChunkMemory), pass, maps);
}

const char *hopper_objection(const gpu_device &gpu, const advance &forward)
{
    const op_shape &shape = forward.shape;
    if (!gpu.runs_hopper)
        return "it needs a Hopper card and a build for sm_90a";
    if (op_describe(shape.kind)->channel_gates || forward.options.householders == 3)
        return "it takes only a gate for each head, and 1, 2 or 4 steps for each token";
    if (forward.inputs[OP_Q].dtype != RECURD_BF16 || shape.key_dim > sm90::PARTS * BLOCK ||
        shape.key_dim % 8)
        return "it takes only bf16, and a K that is a multiple of 8 up to 128";
    for (const advance_tensor &keys : {forward.inputs[OP_Q], forward.inputs[OP_K]})
        if ((reinterpret_cast<uintptr_t>(keys.data) | 2 * keys.token_stride) % 16)
            return "it needs each token of q and k aligned to 16 bytes";
    for (const op_input input : {OP_Q, OP_K, OP_V}) {
        const int64_t stride = std::max<int64_t>(forward.inputs[input].token_stride,
                                                 shape.value_heads * shape.key_dim);
        if (stride * (forward.tokens + 1) >= sm90::RowMap::MOST_ELEMENTS)
            return "it takes only tensors of less than 16 GiB";
    }
    return nullptr;
}

} // namespace recurd::gradients

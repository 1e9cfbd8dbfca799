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
__global__ void __launch_bounds__(THREADS, 4) prepare(const __grid_constant__ Pass pass)
{
    ON_HOPPER(shared_memory<Preparation>()->run<DELTA>(pass));
}

template <bool DELTA>
__global__ void __launch_bounds__(THREADS, 2)
    scan(const __grid_constant__ Pass pass, bool summarises, int stages)
{
    ON_HOPPER(run_scan<DELTA>(pass, summarises, shared_memory<ScanStage>(), stages));
}

template <bool DELTA>
__global__ void __launch_bounds__(ITEM_THREADS, 1) differentiate(const __grid_constant__ Pass pass)
{
    ON_HOPPER(run_chunks<DELTA>(pass, *shared_memory<ChunkMemory>()));
}

void queue_preparation(Queue &queue, const Pass &pass)
{
    launch_large(queue, pass.call.delta ? prepare<true> : prepare<false>,
                 count_chunks(pass.call, CHUNK_ROWS) * pass.call.shape.value_heads, THREADS,
                 sizeof(Preparation), pass);
}

void queue_rest(Queue &queue, const Pass &pass)
{
    const bool delta = pass.call.delta;
    const int processors = queue.gpu.base.info.processors;
    queue_scans(queue, pass, [&](int blocks, bool summarises) {
        const int stages = blocks <= processors ? MANY_STAGES : FEW_STAGES;
        launch_large(queue, delta ? scan<true> : scan<false>, blocks, THREADS,
                     stages * sizeof(ScanStage), pass, summarises, stages);
    });
    const int waves =
        divide_up(count_sums(pass.call), processors * (MOST_ITEMS / pass.call.summed_heads));
    launch_large(queue, delta ? differentiate<true> : differentiate<false>, waves * processors,
                 ITEM_THREADS, sizeof(ChunkMemory), pass);
}

} // namespace sm90

const size_t HOPPER_RECORD_BYTES = sizeof(sm90::ChunkRecord);

// The last kernel takes in the gradients of the exact heads, so the fp32 kernels come before it.
void differentiate_on_hopper(Queue &queue, const Pass &pass)
{
    sm90::queue_preparation(queue, pass);
    if (pass.margins)
        differentiate_exactly(queue, pass);
    sm90::queue_rest(queue, pass);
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
    return nullptr;
}

} // namespace recurd::gradients

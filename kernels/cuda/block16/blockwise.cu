// Sizing and launching the blockwise kernel.
#include "kernels/cuda/block16/blockwise.cuh"

#include <algorithm>

namespace recurd
{
namespace blockwise
{
namespace
{

// A thread block that is as wide as WIDEST has a multiprocessor to itself, and narrower ones share
// it.
struct Geometry {
    void (*kernel)(Launch);
    int threads;
    size_t shared_bytes;

    Geometry(const gpu_device &gpu, const Launch &launch)
    {
        const Form form = launch.call.form;
        const Variants &variants = form == Form::PER_HEAD      ? PER_HEAD
                                   : form == Form::PER_CHANNEL ? PER_CHANNEL
                                                               : RANK_TWO;
        const Variant &variant = variant_for(variants.begin(), launch);
        const int advancing = launch.slice_columns / BLOCK;
        const int stage_bytes = variant.stage_bytes(launch.call.delta);
        const int room = int((gpu.most_shared_bytes - variant.header_bytes) / stage_bytes);
        const int stages = std::min({advancing, MAX_STAGES, room});
        kernel = launch.call.inputs[OP_Q].dtype == RECURD_F16 ? variant.fp16 : variant.bf16;
        threads = (advancing + stages) * WARP;
        shared_bytes = variant.header_bytes + stages * stage_bytes;
    }
};

cudaError_t load(const gpu_device &gpu)
{
    for (const Variants *variants : {&PER_HEAD, &PER_CHANNEL, &RANK_TWO})
        for (const Variant &variant : *variants)
            if (const cudaError_t result =
                    load_kernels({variant.fp16, variant.bf16}, gpu.most_shared_bytes))
                return result;
    return cudaSuccess;
}

int workers(const gpu_device &gpu, const Launch &launch)
{
    const Geometry geometry(gpu, launch);
    int blocks = 1;
    cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, geometry.kernel, geometry.threads,
                                                  geometry.shared_bytes);
    return gpu.base.info.processors * blocks / launch.slices(launch.slice_columns);
}

void run(Queue &queue, const Launch &launch)
{
    const Geometry geometry(queue.gpu, launch);
    queue.launch(geometry.kernel, dim3(launch.workers, launch.slices(launch.slice_columns)),
                 geometry.threads, geometry.shared_bytes, launch);
}

int slice_columns(const op_shape &shape)
{
    const Form form = Call(advance{shape}).form;
    return shape.value_dim > SLICE ? most_columns(shape.key_dim, form) : SLICE;
}

} // namespace
} // namespace blockwise

const Family BLOCKWISE = {blockwise::load, blockwise::workers, blockwise::run,
                          blockwise::slice_columns};

} // namespace recurd

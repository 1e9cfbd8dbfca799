// The recurrent kernel on the jobs of a split advance, which keeps fp32 inputs off the tensor
// cores.
#include "kernels/cuda/recurrent/recurrent.cuh"

namespace recurd
{
namespace
{

using namespace recurrent;

template <int K, Form FORM>
__global__ void __launch_bounds__(THREADS)
    recurrent_jobs(const __grid_constant__ Launch launch, const __grid_constant__ Sharing sharing)
{
    __shared__ CurrentJob current;
    await_earlier_kernels();
    for_each_job(launch, current, [&](const Job &job) {
        const Band band(launch.columns(job), blockIdx.y, SLICE);
        StateTile<K, SLICE> tile(launch, band, BlockMemory<K, FORM>(sharing).state);
        const int64_t no_slot = PADDING;
        tile.order(job);
        run_job<K, FORM, BOTH>(launch, job, no_slot, sharing, band, tile, [](auto &) {});
    });
}

template <int K, Form FORM>
constexpr Kernel KERNEL = Kernel::of<K, FORM, StateTile<K, SLICE>>(recurrent_jobs<K, FORM>);

template <int K>
constexpr Variant VARIANT = {
    K, {KERNEL<K, Form::PER_HEAD>, KERNEL<K, Form::PER_CHANNEL>, KERNEL<K, Form::RANK_TWO>}};

const Variant VARIANTS[] = {VARIANT<64>, VARIANT<128>, VARIANT<256>};

cudaError_t load(const gpu_device &)
{
    return load_variants(VARIANTS);
}

int workers(const gpu_device &gpu, const Launch &launch)
{
    return gpu.base.info.processors * 2 / launch.slices();
}

void run(Queue &queue, const Launch &launch)
{
    if (launch.split == ADVANCE_SPLIT_OFF)
        return run_steps(queue, launch);
    kernel_for(VARIANTS, launch)
        .run(queue, launch, dim3(launch.workers, launch.slices()), staged_rows(launch.call));
}

int slice_columns(const op_shape &)
{
    return SLICE;
}

} // namespace

const Family RECURRENT = {load, workers, run, slice_columns};

} // namespace recurd

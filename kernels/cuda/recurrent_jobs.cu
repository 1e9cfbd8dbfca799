// The recurrent kernel on the jobs of a split advance, which keeps fp32 inputs off the tensor
// cores.
#include "kernels/cuda/recurrent.cuh"

namespace recurd
{
namespace
{

using namespace recurrent;

template <int K, Form FORM>
__global__ void __launch_bounds__(THREADS) recurrent_jobs(const __grid_constant__ Launch launch)
{
    __shared__ Job current;
    await_earlier_kernels();
    for_each_job(launch, current, [&](const Job &job) {
        run_job<K, FORM>(launch, job, blockIdx.y, false, [](State<K> &) {});
    });
}

struct Variant {
    int key_dim;
    void (*per_head)(Launch);
    void (*per_channel)(Launch);
    void (*rank_two)(Launch);
};

template <int K>
constexpr Variant VARIANT = {K, recurrent_jobs<K, Form::PER_HEAD>,
                             recurrent_jobs<K, Form::PER_CHANNEL>,
                             recurrent_jobs<K, Form::RANK_TWO>};

const Variant VARIANTS[] = {VARIANT<64>, VARIANT<128>, VARIANT<256>};

cudaError_t load(const gpu_device &)
{
    for (const Variant &variant : VARIANTS)
        if (const cudaError_t result =
                load_kernels({variant.per_head, variant.per_channel, variant.rank_two}))
            return result;
    return load_steps();
}

int workers(const gpu_device &gpu, const Launch &launch)
{
    return gpu.base.info.processors * 2 / launch.slices();
}

void run(Queue &queue, const Launch &launch)
{
    if (launch.split == ADVANCE_SPLIT_OFF)
        return run_steps(queue, launch);
    const Variant &variant = variant_for(VARIANTS, launch);
    const Form form = form_of(launch.call.shape.kind);
    queue.launch(form == Form::PER_HEAD      ? variant.per_head
                 : form == Form::PER_CHANNEL ? variant.per_channel
                                             : variant.rank_two,
                 dim3(launch.workers, launch.slices()), THREADS, 0, launch);
}

} // namespace

const Family RECURRENT = {load, workers, run};

} // namespace recurd

// The recurrent kernel on whole runs: a decode step, or a short chunk.
#include "kernels/cuda/ring.cuh"

namespace recurd
{
namespace
{

using namespace recurrent;

template <int K, Form FORM>
__global__ void __launch_bounds__(THREADS, resident_blocks(K))
    recurrent_steps(const __grid_constant__ Launch launch)
{
    const OwnSlice slice(launch);
    await_earlier_kernels();
    Job job = whole_run(launch, slice.sequence, slice.head);
    if (launch.short_below > 0 && job.tokens >= launch.short_below)
        return;
    job.tokens = launch.taken(job.sequence);
    if (slice.index == 0 && threadIdx.x == 0)
        count_tokens(launch, job);
    const bool pending = !gates_channels(FORM) && Ring<K>::of(launch, job, slice.index).is_in_use();
    run_job<K, FORM>(launch, job, slice.index, launch.fuses_edges, [&](State<K> &state) {
        if (__builtin_expect(pending, false))
            Ring<K>::of(launch, job, slice.index).drain_into(state, job.to);
    });
}

struct Variant {
    int key_dim;
    void (*by_form[4])(Launch);
};

template <int K>
constexpr Variant VARIANT = {
    K,
    {recurrent_steps<K, Form::DELTA_RULE>, recurrent_steps<K, Form::PER_HEAD>,
     recurrent_steps<K, Form::PER_CHANNEL>, recurrent_steps<K, Form::RANK_TWO>}};

const Variant VARIANTS[] = {VARIANT<64>, VARIANT<128>, VARIANT<256>};

} // namespace

cudaError_t load_steps()
{
    for (const Variant &variant : VARIANTS)
        for (const auto kernel : variant.by_form)
            if (const cudaError_t result = load_kernels({kernel}))
                return result;
    return cudaSuccess;
}

void run_steps(Queue &queue, const Launch &launch)
{
    const Form form = leanest_form(launch.call.shape);
    queue.launch(variant_for(VARIANTS, launch).by_form[int(form)], OwnSlice::blocks(launch),
                 THREADS, 0, launch);
}

} // namespace recurd

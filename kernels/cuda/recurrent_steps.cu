// The recurrent kernel on whole runs: a decode step, or a short chunk.
#include "kernels/cuda/recurrent.cuh"

namespace recurd
{
namespace
{

using namespace recurrent;

// Neighbouring blocks take neighbouring memory: the slices of a head, then the heads of a sequence.
template <int K, Form FORM>
__global__ void __launch_bounds__(THREADS, K <= 64    ? 6
                                           : K <= 128 ? 4
                                                      : 2)
    recurrent_steps(const __grid_constant__ Launch launch)
{
    const unsigned slices = launch.slices(), heads = launch.call.shape.value_heads;
    const unsigned slice = blockIdx.x % slices, run = blockIdx.x / slices;
    await_earlier_kernels();
    Job job = whole_run(launch, run / heads, run % heads);
    if (launch.short_below > 0 && job.tokens >= launch.short_below)
        return;
    job.tokens = launch.taken(job.sequence);
    if (slice == 0 && threadIdx.x == 0)
        count_tokens(launch, job);
    Worker<K, FORM>(launch, job, slice)
        .run(FORM != Form::DELTA_RULE && launch.fuses_edges && job.kind != Job::BLANK);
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
    // A decode step of one sequence is so short that each further test in it shows.
    const op_shape &shape = launch.call.shape;
    const bool simplest = is_plain_delta_rule(shape) && !shape.conv_width && !shape.spare_bytes;
    const Form form = simplest ? Form::DELTA_RULE : form_of(shape.kind);
    const unsigned runs = unsigned(launch.call.sequences) * shape.value_heads;
    queue.launch(variant_for(VARIANTS, launch).by_form[int(form)], runs * launch.slices(), THREADS,
                 0, launch);
}

} // namespace recurd

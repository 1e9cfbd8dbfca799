// The recurrent kernel with deferred writes on [K, V] states: its steps and its commits.
#include "kernels/cuda/recurrent/deferred_step.cuh"

namespace recurd
{
namespace
{

using namespace recurrent;

constexpr int RESIDENT_BLOCKS = 4;

template <class Element, int ROWS>
__global__ void __launch_bounds__(THREADS, ROWS <= 4 ? RESIDENT_BLOCKS : RESIDENT_BLOCKS - 1)
    deferred_steps(const __grid_constant__ Launch launch, const __grid_constant__ Sharing sharing)
{
    __shared__ typename Deferrer<Element, ROWS>::RingCopy copy;
    const OwnSequence sequence(launch, sharing);
    Job job = sequence.run<true>(launch, blockIdx.y, launch.call.longest);
    if (!launch.has_initial(sequence.index))
        job.from = nullptr;
    const Band band(launch.call.shape.value_dim, blockIdx.x, WIDEST);
    Deferrer<Element, ROWS>(launch, sequence, job, sharing, band, copy).run();
    if (band.first == 0 && threadIdx.x == 0)
        count_tokens(launch, job, sequence.offset);
}

// A block has some of a sequence's key heads. If their pages still hold the draft, it only moves
// their counts; if the ring has been folded since, it takes the kept rows again.
__global__ void __launch_bounds__(THREADS)
    commit_drafts(const __grid_constant__ Launch launch, const __grid_constant__ Sharing sharing)
{
    constexpr int ROWS = MOST_DEFERRED_ROWS;
    __shared__ Deferrer<float, ROWS>::RingCopy copy;
    const op_shape &shape = launch.call.shape;
    const auto first_head = [&](unsigned part) {
        return int(shape.key_heads * part / gridDim.y) * launch.group;
    };
    const int first = first_head(blockIdx.y), end = first_head(blockIdx.y + 1);
    const int pages = (end - first) * launch.slices(NARROW),
              per_token = launch.call.options.householders;

    // The commits of all layers follow one another, and each is a short chain of loads.
    const int64_t guess = guess_offset(launch, sharing.first_sequence + blockIdx.z);
    if (guess != PADDING && int(threadIdx.x) < pages)
        prefetch(static_cast<Page *>(in_slot(launch.call.states.ring, guess)) +
                 first * launch.slices(NARROW) + threadIdx.x);

    const OwnSequence sequence(launch, sharing);
    if (sequence.offset == PADDING)
        return;
    Job job = sequence.run<true>(launch, first, launch.call.longest);
    Page *page = &Ring(launch, sequence.offset).page(first, 0);
    bool gone = false;
    for (int i = threadIdx.x; i < pages; i += THREADS)
        gone |= page[i].cursor.drafted != sequence.length * per_token;
    if (threadIdx.x == THREADS - 1)
        count_tokens(launch, job, sequence.offset);
    if (!__syncthreads_or(gone)) {
        for (int i = threadIdx.x; i < pages; i += THREADS) {
            atomicAdd(&page[i].cursor.count, job.tokens * per_token); // which awaits no answer
            page[i].cursor.drafted = 0;
        }
        return;
    }
    for (int head = first; head < end; head++)
        for (int index = 0; index * WIDEST < shape.value_dim; index++) {
            job = sequence.run<true>(launch, head, launch.call.longest);
            Deferrer<float, ROWS>(launch, sequence, job, sharing, {shape.value_dim, index, WIDEST},
                                  copy)
                .run();
            __syncthreads();
        }
}

template <class Element>
constexpr Kernel streaming(void (*function)(Launch, Sharing))
{
    return Kernel::of<MOST_RING_CHANNELS, Form::PER_HEAD, StateStream<Element>>(function);
}

// By the state's type, and by the logarithm of the rows. For 16-bit states, fewer sizes are
// compiled.
template <class Element, int ROWS>
constexpr Kernel STEP = streaming<Element>(deferred_steps<Element, ROWS>);

const Kernel STEPS[3][4] = {{STEP<float, 1>, STEP<float, 2>, STEP<float, 4>, STEP<float, 8>},
                            {STEP<half, 1>, STEP<half, 8>, STEP<half, 8>, STEP<half, 8>},
                            {STEP<bf16, 1>, STEP<bf16, 8>, STEP<bf16, 8>, STEP<bf16, 8>}};
static_assert(MOST_DEFERRED_ROWS == 8);
const Kernel COMMIT = streaming<float>(commit_drafts);

} // namespace

cudaError_t load_deferred()
{
    for (const auto &kernels : STEPS)
        for (const Kernel &kernel : kernels)
            if (const cudaError_t result = kernel.load())
                return result;
    const cudaError_t result = COMMIT.load();
    return result ? result : load_channel_steps();
}

// With a gate per head, only the daemon's pool has commits, and decode.cu takes [V, K] states.
bool can_defer(const Call &call)
{
    const advance_states &states = call.states;
    const bool is_own_pool = !states.ring_slot_bytes && call.shape.state_type == RECURD_F32;
    return states.ring && !call.chunk_states && most_rows(call) <= MOST_DEFERRED_ROWS &&
           (gates_channels(call.form) || (!states.v_first && (!call.kept || is_own_pool))) &&
           (!states.has_initial || (states.final && !call.kept));
}

// Short of a wave of blocks, a step waits on latency, to which the ring adds, and not on bandwidth.
bool deferring_pays(const gpu_device &gpu, const Call &call)
{
    return bands_in(call, SLICE) > gpu.base.info.processors * (RESIDENT_BLOCKS - 1);
}

void run_deferred(Queue &queue, const Launch &launch)
{
    const Call &call = launch.call;
    if (gates_channels(call.form))
        return run_channel_steps(queue, launch);
    if (!call.kept) {
        const int rows = call.shape.state_type == RECURD_F32 || most_rows(call) <= 1
                             ? staged_rows(call)
                             : MOST_DEFERRED_ROWS;
        const dim3 blocks(divide_up(call.shape.value_dim, WIDEST), call.shape.value_heads,
                          call.sequences);
        return STEPS[call.shape.state_type][__builtin_ctz(rows)].run(queue, launch, blocks, rows);
    }
    const int parts = queue.gpu.base.info.processors / std::max(call.sequences, 1);
    const dim3 blocks(1, std::clamp(parts, 1, call.shape.key_heads), call.sequences);
    COMMIT.run(queue, launch, blocks, MOST_DEFERRED_ROWS);
}

} // namespace recurd

// The recurrent kernel with deferred writes: its steps, its commits, and the folding of its rings.
#include "kernels/cuda/recurrent/deferred_step.cuh"

namespace recurd
{
namespace
{

using namespace recurrent;

constexpr int RESIDENT_BLOCKS = 4;

template <int ROWS>
__global__ void __launch_bounds__(THREADS, ROWS <= 4 ? RESIDENT_BLOCKS : RESIDENT_BLOCKS - 1)
    deferred_steps(const __grid_constant__ Launch launch, const __grid_constant__ Sharing sharing)
{
    __shared__ typename Deferrer<ROWS>::RingCopy copy;
    const OwnSequence sequence(launch, sharing);
    const Job job = sequence.run(launch, blockIdx.y, launch.call.longest);
    const Band band(launch.call.shape.value_dim, blockIdx.x, WIDEST);
    Deferrer<ROWS>(launch, sequence, job, sharing, band, copy).run();
    if (band.first == 0 && threadIdx.x == 0)
        count_tokens(launch, job, sequence.offset);
}

// A block has some of a sequence's key heads. If their pages still hold the draft, it only moves
// their counts; if the ring has been folded since, it takes the kept rows again.
__global__ void __launch_bounds__(THREADS)
    commit_drafts(const __grid_constant__ Launch launch, const __grid_constant__ Sharing sharing)
{
    constexpr int ROWS = MOST_DEFERRED_ROWS;
    __shared__ Deferrer<ROWS>::RingCopy copy;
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
    Job job = sequence.run(launch, first, launch.call.longest);
    Page *page = &Ring(launch, job, sequence.offset, {shape.value_dim, 0, WIDEST}).page();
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
            job = sequence.run(launch, head, launch.call.longest);
            Deferrer<ROWS>(launch, sequence, job, sharing, {shape.value_dim, index, WIDEST}, copy)
                .run();
            __syncthreads();
        }
}

template <int K>
__global__ void __launch_bounds__(THREADS)
    fold_rings(const __grid_constant__ Launch launch, const __grid_constant__ Sharing sharing)
{
    await_earlier_kernels();
    const int sequence = sharing.first_sequence + blockIdx.z;
    const int64_t slot = slot_offset(launch, sequence);
    const Job job = state_of(launch, sequence, blockIdx.y, slot);
    const Band band(launch.call.shape.value_dim, blockIdx.x, SLICE);
    const Ring ring(launch, job, slot, band);
    const Cursor cursor = ring.exists() ? ring.page().cursor : Cursor{};
    if (!cursor.is_in_use())
        return;
    StateTile<K, SLICE> tile(launch, band, Room<K, Form::PER_HEAD>(sharing).state);
    tile.order(job);
    await_copies();
    __syncthreads();
    State<K, SLICE> state;
    tile.take(state);
    ring.drain_into(state, cursor, true);
    tile.put(state);
    report_end(launch, job, state.size());
    __syncthreads();
    tile.store(static_cast<float *>(const_cast<void *>(job.from)));
}

constexpr Kernel streaming(void (*function)(Launch, Sharing))
{
    return Kernel::of<MOST_RING_CHANNELS, Form::PER_HEAD, StateStream>(function);
}

template <int K>
constexpr Kernel FOLD = Kernel::of<K, Form::PER_HEAD, StateTile<K, SLICE>>(fold_rings<K>);

// By the logarithm of the rows.
const Kernel STEPS[] = {streaming(deferred_steps<1>), streaming(deferred_steps<2>),
                        streaming(deferred_steps<4>),
                        streaming(deferred_steps<MOST_DEFERRED_ROWS>)};
const Kernel COMMIT = streaming(commit_drafts);
const Kernel FOLDS[] = {FOLD<64>, FOLD<MOST_RING_CHANNELS>};

} // namespace

cudaError_t load_deferred()
{
    for (const Kernel &kernel :
         {STEPS[0], STEPS[1], STEPS[2], STEPS[3], COMMIT, FOLDS[0], FOLDS[1]})
        if (const cudaError_t result = kernel.load())
            return result;
    return cudaSuccess;
}

// Short of a wave of blocks, a step waits on latency, to which the ring adds, and not on bandwidth.
bool deferring_pays(const gpu_device &gpu, const advance &call)
{
    return bands_in(call, SLICE) > gpu.base.info.processors * (RESIDENT_BLOCKS - 1);
}

void run_deferred(Queue &queue, const Launch &launch)
{
    const advance &call = launch.call;
    if (!call.kept)
        return STEPS[__builtin_ctz(staged_rows(call))].run(queue, launch, WIDEST);
    const int parts = queue.gpu.base.info.processors / std::max(call.sequences, 1);
    const dim3 blocks(1, std::clamp(parts, 1, call.shape.key_heads), call.sequences);
    COMMIT.run(queue, launch, blocks, MOST_DEFERRED_ROWS);
}

void run_fold(Queue &queue, Launch launch)
{
    launch.call.longest = 0; // it stages nothing
    FOLDS[key_floats(launch.call.shape) == MOST_RING_CHANNELS].run(queue, launch, SLICE);
}

} // namespace recurd

using namespace recurd;

// A bf16 state is rounded at every step, which a ring would not do.
size_t gpu_ring_bytes(const op_shape *shape)
{
    if (form_of(shape->kind) != Form::PER_HEAD || shape->state_type != RECURD_F32 ||
        shape->key_dim > MOST_RING_CHANNELS || (shape->key_dim | shape->value_dim) % 4 != 0)
        return 0;
    return Ring::bytes(*shape);
}

recurd_status gpu_fold(device_stream *stream, const advance *call, error *error)
{
    Queue queue(stream);
    run_fold(queue, Launch::of(*call));
    return gpu_check(queue.result, "fold the rings", error);
}

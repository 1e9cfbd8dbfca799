// Takes rings into their states, ahead of a kernel that does not, or when a caller asks for it.
// ring.cuh describes them.
#include "kernels/cuda/recurrent/ring.cuh"

namespace recurd
{
namespace
{

using namespace recurrent;

// A band's pages, whatever they held.
DEVICE void empty(const Ring &ring, int head, Band band)
{
    if (ring.exists() && int(threadIdx.x) * NARROW < band.width) {
        Page &page = ring.page(head, band.first + threadIdx.x * NARROW);
        page.cursor = {};
        page.reset_arrivals();
    }
}

template <int K>
__global__ void __launch_bounds__(THREADS)
    fold_rings(const __grid_constant__ Launch launch, const __grid_constant__ Sharing sharing)
{
    await_earlier_kernels();
    const int sequence = sharing.first_sequence + blockIdx.z, head = blockIdx.y;
    const int64_t slot = slot_offset(launch, sequence);
    if (slot == PADDING)
        return;
    const Band band(launch.call.shape.value_dim, blockIdx.x, SLICE);
    const Checkpoint checkpoint(launch, sequence);
    empty({launch,
           offset_beside(checkpoint.offset, checkpoint.slot, launch.call.states.ring_slot_bytes)},
          head, band);
    const Ring ring = Ring::of(launch, sequence, slot);
    if (!launch.has_initial(sequence))
        return empty(ring, head, band);
    Cursor cursor = ring.page(head, band.first).cursor;
    if (!cursor.is_in_use())
        return;
    cursor.count = cursor.count_with_accepted(launch, sequence);

    const Job job = state_of(launch, sequence, head, slot);
    StateTile<K, SLICE> tile(launch, band, BlockMemory<K, Form::PER_HEAD>(sharing).state);
    tile.order(job);
    await_copies();
    __syncthreads();
    State<K, SLICE> state;
    tile.take(state);
    ring.drain_into(state, head, launch.key_head(head), band, cursor, true);
    tile.put(state);
    report_end(launch, job, state.size());
    __syncthreads();
    tile.store(launch.source(job));
}

template <int K>
constexpr Kernel FOLD = Kernel::of<K, Form::PER_HEAD, StateTile<K, SLICE>>(fold_rings<K>);

const Kernel FOLDS[] = {FOLD<64>, FOLD<MOST_RING_CHANNELS>};

} // namespace

cudaError_t load_fold()
{
    const cudaError_t result = FOLDS[0].load();
    return result ? result : FOLDS[1].load();
}

size_t ring_bytes(const Call &call)
{
    return suits_ring(call) ? Ring::bytes(call.shape) : 0;
}

void run_fold(Queue &queue, Launch launch)
{
    const op_shape &shape = launch.call.shape;
    const dim3 blocks(divide_up(shape.value_dim, SLICE), shape.value_heads, launch.call.sequences);
    launch.fuses_conv = false;
    FOLDS[key_floats(shape) == MOST_RING_CHANNELS].run(queue, launch, blocks, 1);
}

} // namespace recurd

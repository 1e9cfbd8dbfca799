// Takes rings into their states, ahead of a kernel that does not, or when a caller asks for it.
// ring.cuh and channel_ring.cuh describe them.
#include "kernels/cuda/recurrent/channel_ring.cuh"

namespace recurd
{
namespace
{

using namespace recurrent;

template <int K, Form FORM>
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
    const RingOf<K, FORM> later(launch, offset_beside(checkpoint.offset, checkpoint.slot,
                                                      launch.call.states.ring_slot_bytes));
    if (later.exists())
        later.empty(head, band);
    const auto ring = RingOf<K, FORM>::of(launch, sequence, slot);
    if (!launch.has_initial(sequence))
        return ring.empty(head, band);
    Cursor cursor = ring.cursor(head, band.first);
    if (!cursor.is_in_use())
        return;
    cursor.count = cursor.count_with_accepted(launch, sequence);

    const Job job = state_of(launch, sequence, head, slot);
    StateTile<K, SLICE> tile(launch, band, BlockMemory<K, FORM>(sharing).state);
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

template <int K, Form FORM>
constexpr Kernel FOLD = Kernel::of<K, FORM, StateTile<K, SLICE>>(fold_rings<K, FORM>);

template <int K>
constexpr Variant FOLDING = {
    K, {FOLD<K, Form::PER_HEAD>, FOLD<K, Form::PER_CHANNEL>, FOLD<K, Form::RANK_TWO>}};

const Variant FOLDS[] = {FOLDING<64>, FOLDING<MOST_RING_CHANNELS>};

} // namespace

cudaError_t load_fold()
{
    return load_variants(FOLDS);
}

size_t ring_bytes(const Call &call)
{
    return suits_ring(call)           ? Ring::bytes(call.shape)
           : suits_channel_ring(call) ? channel_ring_bytes(call)
                                      : 0;
}

void run_fold(Queue &queue, Launch launch)
{
    const op_shape &shape = launch.call.shape;
    const dim3 blocks(divide_up(shape.value_dim, SLICE), shape.value_heads, launch.call.sequences);
    launch.fuses_conv = false;
    kernel_for(FOLDS, launch).run(queue, launch, blocks, 1);
}

} // namespace recurd

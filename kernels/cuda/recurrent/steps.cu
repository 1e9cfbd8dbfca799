// The recurrent kernel on whole runs: a decode step, or a short chunk.
#include "kernels/cuda/recurrent/ring.cuh"

namespace recurd
{
namespace
{

using namespace recurrent;

// As many as leave enough registers.
HOST_DEVICE constexpr int resident_blocks(int key_dim, Form form)
{
    return key_dim > 64                ? 512 / key_dim
           : form == Form::PER_CHANNEL ? 8
           : form == Form::RANK_TWO    ? 7
                                       : 6;
}

DEVICE bool convolves(const Launch &launch)
{
    return launch.fuses_conv && launch.call.shape.conv_width > 0;
}

// NARROW columns from `column` on, in every `step`th row from `row` on.
DEVICE void prefetch_state(const Launch &launch, const Job &job, int column, int row, int step)
{
    const op_shape &shape = launch.call.shape;
#pragma unroll 1
    for (; job.from && row < shape.key_dim; row += step)
        prefetch(
            in_slot(job.from, (row * shape.value_dim + column) * element_bytes(shape.state_type)));
}

// A block's life is short, and it has no load in flight for the start and the end of it. So it also
// sends to L2 for the band of one that starts soon after.
DEVICE void prefetch_later_band(const Launch &launch, int sequence, Band band)
{
    const int column = threadIdx.x % 2 * NARROW;
    if (sequence < launch.call.sequences && column < band.width)
        prefetch_state(launch,
                       state_of(launch, sequence, blockIdx.y, slot_offset(launch, sequence)),
                       band.first + column, threadIdx.x / 2, THREADS / 2);
}

DEVICE CursorInbox &cursor_inbox()
{
    __shared__ CursorInbox inbox;
    return inbox;
}

// By the warps that hold the state. `slot` is the job's offset, here and below.
template <Form FORM>
DEVICE void order_cursor(const Launch &launch, const Job &job, int64_t slot, Band band)
{
    if (FORM == Form::PER_HEAD)
        Ring(launch, job, slot, band).order_cursor(cursor_inbox());
}

// `ROLE` is this warp's.
template <int K, Form FORM, Role ROLE, int WIDTH>
DEVICE void run_band(const Launch &launch, const Sharing &sharing, const Job &job,
                     const int64_t &slot, Band band, StateTile<K, WIDTH> &tile)
{
    constexpr bool MAY_HAVE_RING = FORM == Form::PER_HEAD && ROLE & HOLDS_STATE;
    const CursorInbox &cursor = cursor_inbox();
    run_job<K, FORM, ROLE>(launch, job, slot, sharing, band, tile, [&](auto &state) {
        if (MAY_HAVE_RING && __builtin_expect(cursor.take().is_in_use(), false))
            Ring(launch, job, slot, band).drain_into(state, cursor.take(), job.to);
    });
    if (ROLE & HOLDS_STATE && band.first == 0 && threadIdx.x == 0)
        count_tokens(launch, job, slot);
}

template <int K, Form FORM>
__global__ void __launch_bounds__(THREADS, resident_blocks(K, FORM))
    recurrent_steps(const __grid_constant__ Launch launch, const __grid_constant__ Sharing sharing)
{
    // There are no registers to spare for these.
    __shared__ Job job;
    __shared__ int64_t slot;
    const Band band(launch.call.shape.value_dim, blockIdx.x, SLICE);
    const OwnSequence sequence(launch, sharing);
    if (launch.short_below > 0 && sequence.length >= launch.short_below)
        return;
    StateTile<K, SLICE> tile(launch, band, Room<K, FORM>(sharing).state);
    tile.order(state_of(launch, sequence.index, blockIdx.y, sequence.offset));
    if (threadIdx.x == 0) {
        job = sequence.run(launch, blockIdx.y, convolves(launch) ? launch.call.longest : INT32_MAX);
        slot = sequence.offset;
    }
    if (sharing.lookahead > 0)
        prefetch_later_band(launch, sequence.index + sharing.lookahead, band);
    __syncthreads();
    order_cursor<FORM>(launch, job, slot, band);
    run_band<K, FORM, BOTH>(launch, sharing, job, slot, band, tile);
}

// By a warp that has nothing else to do.
DEVICE void prefetch_band(const Launch &launch, Band band)
{
    const int64_t slot = guess_offset(launch, blockIdx.z);
    const Job job = state_of(launch, blockIdx.z, blockIdx.y, slot);
    if (const Ring ring(launch, job, slot, band); ring.exists())
        prefetch(&ring.page());
    prefetch_state(launch, job, band.first, lane_index(), WARP);
}

// Sends for a band the moment that earlier kernels have finished, from the slot that it guessed
// meanwhile. The true one arrives with it, and is hardly ever another.
template <Form FORM, class Tile>
DEVICE OwnSequence order_early(const Launch &launch, const Sharing &sharing, Band band, Tile &tile)
{
    __shared__ int guess;
    const NamedBarrier holders{HOLDS_STATE, THREADS};
    const int index = sharing.first_sequence + blockIdx.z;
    if (threadIdx.x == 0)
        guess = guess_slot(launch, index);
    holders.sync();
    const int64_t offset = offset_of_slot(launch.call.states, guess);
    Job start = state_of(launch, index, blockIdx.y, offset);
    start.from = opaque(start.from);

    OwnSequence sequence(launch, sharing, OwnSequence::SLOT);
    sequence.offset = offset;
    const auto order = [&](const Job &job) {
        tile.order(job);
        order_cursor<FORM>(launch, job, sequence.offset, band);
    };
    order(start);
    if (__builtin_expect(sequence.slot != guess, false)) {
        await_copies();
        holders.sync();
        sequence.offset = offset_of_slot(launch.call.states, sequence.slot);
        order(state_of(launch, index, blockIdx.y, sequence.offset));
    }
    return sequence;
}

// A few short runs wait on the longest chain of instructions, and not on bandwidth. So this has
// four times the threads for each.
template <int K, Form FORM>
__global__ void __launch_bounds__(2 * THREADS, 2)
    narrow_steps(const __grid_constant__ Launch launch, const __grid_constant__ Sharing sharing)
{
    const Band band(launch.call.shape.value_dim, blockIdx.x, NARROW);
    StateTile<K, NARROW> tile(launch, band, Room<K, FORM>(sharing).state);
    const int warp = warp_index();
    if (warp < THREADS / WARP) {
        const OwnSequence sequence = order_early<FORM>(launch, sharing, band, tile);
        const Job job = sequence.run(launch, blockIdx.y, launch.call.longest);
        run_band<K, FORM, HOLDS_STATE>(launch, sharing, job, sequence.offset, band, tile);
    } else {
        if (warp == 2 * THREADS / WARP - 1 && sharing.rows == 1 && !convolves(launch))
            prefetch_band(launch, band);
        const bool has_conv = convolves(launch) || launch.call.inputs[OP_SPARE].data;
        const OwnSequence sequence(launch, sharing,
                                   has_conv ? OwnSequence::OFFSET : OwnSequence::TOKENS);
        const Job job = sequence.run(launch, blockIdx.y, launch.call.longest);
        run_band<K, FORM, STAGES_ROWS>(launch, sharing, job, sequence.offset, band, tile);
    }
}

template <int K, Form FORM>
constexpr Kernel WIDE_KERNEL = Kernel::of<K, FORM, StateTile<K, SLICE>>(recurrent_steps<K, FORM>);

template <int K, Form FORM>
constexpr Kernel NARROW_KERNEL = Kernel::of<K, FORM, StateTile<K, NARROW>>(narrow_steps<K, FORM>,
                                                                           2 * THREADS);

template <int K>
constexpr Variant WIDE_VARIANT = {K,
                                  {WIDE_KERNEL<K, Form::PER_HEAD>,
                                   WIDE_KERNEL<K, Form::PER_CHANNEL>,
                                   WIDE_KERNEL<K, Form::RANK_TWO>}};

template <int K>
constexpr Variant NARROW_VARIANT = {K,
                                    {NARROW_KERNEL<K, Form::PER_HEAD>,
                                     NARROW_KERNEL<K, Form::PER_CHANNEL>,
                                     NARROW_KERNEL<K, Form::RANK_TWO>}};

constexpr int MOST_NARROW_KEYS = 128;
const Variant WIDE_VARIANTS[] = {WIDE_VARIANT<64>, WIDE_VARIANT<128>, WIDE_VARIANT<256>};
const Variant NARROW_VARIANTS[] = {NARROW_VARIANT<64>, NARROW_VARIANT<MOST_NARROW_KEYS>};

} // namespace

cudaError_t load_steps()
{
    const cudaError_t result = load_variants(WIDE_VARIANTS);
    return result ? result : load_variants(NARROW_VARIANTS);
}

void run_steps(Queue &queue, Launch launch)
{
    const advance &call = launch.call;
    if (launch.short_below > 0)
        launch.call.longest = launch.short_below - 1;
    if (call.shape.key_dim <= MOST_NARROW_KEYS && !launch.short_below && !call.chunk_states &&
        most_rows(call) <= staged_rows(call) &&
        bands_in(call, NARROW) <= 2 * queue.gpu.base.info.processors)
        kernel_for(NARROW_VARIANTS, launch).run(queue, launch, NARROW);
    else
        kernel_for(WIDE_VARIANTS, launch).run(queue, launch, SLICE);
}

} // namespace recurd

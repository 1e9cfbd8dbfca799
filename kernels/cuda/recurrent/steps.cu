// The recurrent kernel on whole runs: a decode step, or a short chunk.
#include "kernels/cuda/recurrent/channel_ring.cuh"
#include "kernels/cuda/recurrent/recurrent.cuh"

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

// NARROW columns from `column` on, in every `step`th row from `row` on. In a [V, K] state those
// columns are one stretch of memory, and a "row" is any NARROW elements of it.
template <Layout LAYOUT>
DEVICE void prefetch_state(const Launch &launch, const Job &job, int column, int row, int step)
{
    const op_shape &shape = launch.call.shape;
    constexpr bool v_first = LAYOUT == Layout::V_FIRST;
    const int first = v_first ? column * shape.key_dim : column;
    const int stride = v_first ? min(NARROW, shape.value_dim - column) : shape.value_dim;
#pragma unroll 1
    for (; job.from && row < shape.key_dim; row += step)
        prefetch(in_slot(job.from, (first + row * stride) * element_bytes(shape.state_type)));
}

// A block's life is short, and it has no load in flight for the start and the end of it. So it also
// sends to L2 for the band of one that starts soon after.
template <Layout LAYOUT>
DEVICE void prefetch_later_band(const Launch &launch, int sequence, Band band)
{
    const int column = threadIdx.x % 2 * NARROW;
    if (sequence < launch.call.sequences && column < band.width)
        prefetch_state<LAYOUT>(
            launch, state_of<true>(launch, sequence, blockIdx.y, slot_offset(launch, sequence)),
            band.first + column, threadIdx.x / 2, THREADS / 2);
}

DEVICE auto &cursor_inbox()
{
    __shared__ CursorInbox<THREADS / WARP> inbox;
    return inbox;
}

// By the warps that hold the state. `slot` is the job's offset, here and below.
template <int K, Form FORM>
DEVICE void order_cursor(const Launch &launch, const Job &job, int64_t slot, Band band)
{
    if (K <= MOST_RING_CHANNELS)
        cursor_inbox().order(RingOf<K, FORM>::of(launch, job.sequence, slot), job.head, band.first);
}

// `ROLE` is this warp's.
template <int K, Form FORM, Role ROLE, bool RINGS = true, int WIDTH, Layout LAYOUT>
DEVICE void run_band(const Launch &launch, const Sharing &sharing, const Job &job,
                     const int64_t &slot, Band band, StateTile<K, WIDTH, LAYOUT> &tile)
{
    constexpr bool MAY_HAVE_RING = RINGS && K <= MOST_RING_CHANNELS && ROLE & HOLDS_STATE;
    const auto &cursor = cursor_inbox();
    run_job<K, FORM, ROLE>(launch, job, slot, sharing, band, tile, [&](auto &state) {
        if (MAY_HAVE_RING && __builtin_expect(cursor.take().is_in_use(), false))
            RingOf<K, FORM>::of(launch, job.sequence, slot)
                .drain_into(state, job.head, launch.key_head(job.head), band, cursor.take(),
                            job.to);
    });
    if (ROLE & HOLDS_STATE && band.first == 0 && threadIdx.x == 0)
        count_tokens(launch, job, slot);
}

// A PLAIN launch (jobs.cuh) has no rings here either.
template <int K, Form FORM, Layout LAYOUT, bool PLAIN>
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
    StateTile<K, SLICE, LAYOUT> tile(launch, band, BlockMemory<K, FORM>(sharing).state);
    tile.order(sequence.state<PLAIN>(launch, blockIdx.y));
    if (threadIdx.x == 0) {
        job = sequence.run<PLAIN>(launch, blockIdx.y,
                                  convolves(launch) ? launch.call.longest : INT32_MAX);
        slot = sequence.offset;
    }
    if (sharing.lookahead > 0)
        prefetch_later_band<LAYOUT>(launch, sequence.index + sharing.lookahead, band);
    __syncthreads();
    if (!PLAIN)
        order_cursor<K, FORM>(launch, job, slot, band);
    run_band<K, FORM, BOTH, !PLAIN>(launch, sharing, job, slot, band, tile);
}

// By a warp that has nothing else to do.
template <int K, Form FORM, Layout LAYOUT>
DEVICE void prefetch_band(const Launch &launch, Band band)
{
    const int64_t slot = guess_offset(launch, blockIdx.z);
    const Job job = state_of<true>(launch, blockIdx.z, blockIdx.y, slot);
    if (const RingOf<K, FORM> ring(launch, slot);
        ring.exists() && !launch.call.states.ring_slot_bytes)
        prefetch(&ring.cursor(job.head, band.first));
    prefetch_state<LAYOUT>(launch, job, band.first, lane_index(), WARP);
}

// Sends for a band the moment that earlier kernels have finished, from the slot that it guessed
// meanwhile. The true one arrives with it, and is hardly ever another.
template <int K, Form FORM, class Tile>
DEVICE OwnSequence order_early(const Launch &launch, const Sharing &sharing, Band band, Tile &tile)
{
    __shared__ int guess;
    const NamedBarrier holders{HOLDS_STATE, THREADS};
    const int index = sharing.first_sequence + blockIdx.z;
    if (threadIdx.x == 0)
        guess = guess_slot(launch, index);
    holders.sync();
    const int64_t offset = offset_of_slot(launch.call.states, guess);
    Job start = state_of<true>(launch, index, blockIdx.y, offset);
    start.from = opaque(start.from);

    OwnSequence sequence(launch, sharing, OwnSequence::SLOT);
    sequence.offset = offset;
    const auto order = [&](const Job &job) {
        tile.order(job);
        order_cursor<K, FORM>(launch, job, sequence.offset, band);
    };
    order(start);
    if (__builtin_expect(sequence.slot != guess, false)) {
        await_copies();
        holders.sync();
        sequence.offset = offset_of_slot(launch.call.states, sequence.slot);
        order(state_of<true>(launch, index, blockIdx.y, sequence.offset));
    }
    return sequence;
}

// A few short runs wait on the longest chain of instructions, and not on bandwidth. So this has
// four times the threads for each.
template <int K, Form FORM, Layout LAYOUT>
__global__ void __launch_bounds__(2 * THREADS, 2)
    narrow_steps(const __grid_constant__ Launch launch, const __grid_constant__ Sharing sharing)
{
    const Band band(launch.call.shape.value_dim, blockIdx.x, NARROW);
    StateTile<K, NARROW, LAYOUT> tile(launch, band, BlockMemory<K, FORM>(sharing).state);
    const int warp = warp_index();
    if (warp < THREADS / WARP) {
        const OwnSequence sequence = order_early<K, FORM>(launch, sharing, band, tile);
        const Job job = sequence.run<true>(launch, blockIdx.y, launch.call.longest);
        run_band<K, FORM, HOLDS_STATE>(launch, sharing, job, sequence.offset, band, tile);
    } else {
        if (warp == 2 * THREADS / WARP - 1 && sharing.rows == 1 && !convolves(launch))
            prefetch_band<K, FORM, LAYOUT>(launch, band);
        const bool has_conv = convolves(launch) || launch.call.inputs[OP_SPARE].data;
        const OwnSequence sequence(launch, sharing,
                                   has_conv ? OwnSequence::OFFSET : OwnSequence::TOKENS);
        const Job job = sequence.run<true>(launch, blockIdx.y, launch.call.longest);
        run_band<K, FORM, STAGES_ROWS>(launch, sharing, job, sequence.offset, band, tile);
    }
}

template <int K, Form FORM, Layout LAYOUT, bool PLAIN>
constexpr Kernel
    WIDE = Kernel::of<K, FORM, StateTile<K, SLICE>>(recurrent_steps<K, FORM, LAYOUT, PLAIN>);

template <int K, Form FORM, Layout LAYOUT>
constexpr Kernel NARROWER = Kernel::of<K, FORM, StateTile<K, NARROW>>(narrow_steps<K, FORM, LAYOUT>,
                                                                      2 * THREADS);

template <int K, Layout LAYOUT, bool PLAIN = false>
constexpr Variant WIDE_VARIANT = {K,
                                  {WIDE<K, Form::PER_HEAD, LAYOUT, PLAIN>,
                                   WIDE<K, Form::PER_CHANNEL, LAYOUT, PLAIN>,
                                   WIDE<K, Form::RANK_TWO, LAYOUT, PLAIN>}};

template <int K, Layout LAYOUT>
constexpr Variant NARROW_VARIANT = {K,
                                    {NARROWER<K, Form::PER_HEAD, LAYOUT>,
                                     NARROWER<K, Form::PER_CHANNEL, LAYOUT>,
                                     NARROWER<K, Form::RANK_TWO, LAYOUT>}};

constexpr int MOST_NARROW_KEYS = 128;

struct Variants {
    Variant wide[3], narrow[2];
};

template <Layout LAYOUT>
constexpr Variants VARIANTS = {
    {WIDE_VARIANT<64, LAYOUT>, WIDE_VARIANT<128, LAYOUT>, WIDE_VARIANT<256, LAYOUT>},
    {NARROW_VARIANT<64, LAYOUT>, NARROW_VARIANT<MOST_NARROW_KEYS, LAYOUT>}};

const Variants BY_LAYOUT[] = {VARIANTS<Layout::K_FIRST>, VARIANTS<Layout::V_FIRST>};

// A block is so short that it spends 3% on finding that it has no ring and no engine's roles.
const Variant PLAIN_VARIANTS[] = {WIDE_VARIANT<64, Layout::K_FIRST, true>,
                                  WIDE_VARIANT<MOST_RING_CHANNELS, Layout::K_FIRST, true>};

bool takes_plain_steps(const Call &call)
{
    const advance_states &states = call.states;
    return call.shape.key_dim <= MOST_RING_CHANNELS && !states.v_first && !states.ring &&
           !states.has_initial && !call.chunk_states && !call.checkpoint_tokens &&
           call.speculation == ADVANCE_CERTAIN;
}

} // namespace

cudaError_t load_steps()
{
    for (const Variants &variants : BY_LAYOUT)
        for (const cudaError_t result :
             {load_variants(variants.wide), load_variants(variants.narrow)})
            if (result)
                return result;
    return load_variants(PLAIN_VARIANTS);
}

// The narrow form starts before earlier kernels end, and then reads nothing that steers it but
// slots.
bool takes_narrow_steps(const gpu_device &gpu, const Call &call)
{
    return call.shape.key_dim <= MOST_NARROW_KEYS && !call.chunk_states &&
           !call.states.has_initial && call.speculation == ADVANCE_CERTAIN &&
           most_rows(call) <= staged_rows(call) &&
           bands_in(call, NARROW) <= 2 * gpu.base.info.processors;
}

// Only if the rows are staged at once: otherwise every block would repeat the work on q and k.
bool steps_can_convolve(const Call &call)
{
    const op_shape &shape = call.shape;
    const advance_states &states = call.states;
    const advance_windows &windows = states.windows;
    const bool is_plain = windows.dtype == RECURD_F32 &&
                          windows.row_stride == shape.conv_channels &&
                          windows.channel_stride == 1 && !windows.slot_bytes &&
                          !states.has_initial && !states.accepted;
    const bool can_keep =
        states.arrivals && call.options.householders <= most_convolved_steps(shape.key_dim);
    return most_rows(call) <= most_staged_rows(shape.key_dim) &&
           call.speculation == ADVANCE_CERTAIN &&
           (shape.conv_width == 0 || (is_plain && (can_keep || !windows.final)));
}

void run_steps(Queue &queue, Launch launch)
{
    const Call &call = launch.call;
    if (launch.short_below > 0)
        launch.call.longest = launch.short_below - 1;
    if (!launch.short_below && takes_narrow_steps(queue.gpu, call))
        kernel_for(BY_LAYOUT[call.states.v_first].narrow, launch).run(queue, launch, NARROW);
    else if (takes_plain_steps(call))
        kernel_for(PLAIN_VARIANTS, launch).run(queue, launch, SLICE);
    else
        kernel_for(BY_LAYOUT[call.states.v_first].wide, launch).run(queue, launch, SLICE);
}

} // namespace recurd

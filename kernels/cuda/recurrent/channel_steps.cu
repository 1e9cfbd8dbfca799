// The recurrent kernel with deferred writes, for a gate per channel: its steps, drafts and commits.
//
// A block has a page of the ring (channel_ring.cuh). It scales the entries' keys by the decay since
// each, which makes the true state d S_0 + sum over j of k_j u_j'. Then it takes its columns 64 at
// a time: it rebuilds the true state in registers, runs the rows as any step does, and appends them
// to the ring. Only if they do not fit does it store the state, which is a *fold*.
#include "kernels/cuda/recurrent/channel_decode.cuh"
#include "kernels/cuda/recurrent/channel_entries.cuh"
#include "kernels/cuda/recurrent/recurrent.cuh"

namespace recurd
{
namespace
{

using namespace recurrent;

template <int K, Form FORM>
class ChannelStep
{
  public:
    using Tile = StateTile<K, SLICE>;
    using State = typename Tile::State;

    struct Notes {
        Cursor cursor;               // with the accepted part of a draft counted in
        alignas(16) Decay decays[K]; // of S_0
    };

    DEVICE ChannelStep(const Launch &launch, const Sharing &sharing, const OwnSequence &sequence,
                       const Job &job, Notes &notes)
        : launch(launch), sequence(sequence), job(job), notes(notes),
          band(launch.call.shape.value_dim, blockIdx.x, WIDEST),
          ring(launch,
               offset_beside(sequence.offset, sequence.slot, launch.call.states.ring_slot_bytes)),
          memory(sharing), feed(launch, job, sequence.offset, band, memory)
    {
    }

    DEVICE void run()
    {
        if (launch.call.kept && (!ring.exists() || commit_in_place()))
            return;
        const bool takes_entries = threadIdx.x >= THREADS - WARP; // no other warp stages less
        Cursor found{};
        if (takes_entries && job.from)
            found = ring.cursor(job.head, band.first);
        tile_of(0).order(job);
        if (takes_entries)
            order_entries(found);
        feed.stage(0, feed.rows());
        await_copies();
        __syncthreads();

        const Cursor cursor = notes.cursor;
        count = cursor.count;
        const int capacity =
            channel_capacity<K, FORM>(cursor, feed.rows(), sequence.slot, job.head);
        folds = ring.exists() && (!job.from || count + feed.rows() > capacity);
        if (int(threadIdx.x) < K && count > 0)
            weigh_entries(threadIdx.x);
        if (appends())
            append_keys();
#pragma unroll 1
        for (int part = 0; part * SLICE < band.width; part++)
            take_tile(part);
        if (ring.exists())
            move_cursor(cursor);
        feed.finish();
    }

  private:
    static constexpr bool RANK_TWO = FORM == Form::RANK_TWO;

    // The daemon's drafts have no final state.
    DEVICE bool is_draft() const
    {
        return launch.speculates() || !job.to;
    }

    // A fold takes in the step's rows too, unless they are a draft.
    DEVICE bool appends() const
    {
        return ring.exists() && (!folds || is_draft());
    }

    DEVICE Tile tile_of(int part) const
    {
        return {launch, {band.columns, band.first / SLICE + part, SLICE}, memory.state};
    }

    // The block's copy of an entry.
    DEVICE float *entry(int index) const
    {
        return static_cast<float *>(memory.state) + K * Tile::ROW_BYTES / sizeof(float) +
               index * ring.layout().floats();
    }

    // Where the step's row goes in the ring.
    DEVICE float *appended(int row) const
    {
        return ring.entry(job.head, band.first, (folds ? 0 : count) + row);
    }

    // If the ring still holds the draft, a commit only moves the count.
    DEVICE bool commit_in_place() const
    {
        const Cursor cursor = ring.cursor(job.head, band.first);
        if (!__syncthreads_and(cursor.drafted == sequence.length))
            return false;
        ring.set_cursors(job.head, band, {cursor.count + job.tokens, 0, 0, cursor.has_folded});
        return true;
    }

    // By one warp.
    DEVICE void order_entries(Cursor cursor) const
    {
        cursor.count = cursor.count_with_accepted(launch, job.sequence);
        if (lane_index() == 0)
            notes.cursor = cursor;
        const float *from = ring.entry(job.head, band.first, 0);
#pragma unroll 2
        for (int i = 4 * lane_index(); i < cursor.count * ring.layout().floats(); i += 4 * WARP)
            copy_async<16>(shared_address(entry(0) + i), from + i);
    }

    DEVICE void weigh_entries(int channel) const
    {
        const EntryLayout at = ring.layout();
        DecaySince since;
#pragma unroll 1
        for (int j = count - 1; j >= 0; j--) {
            float *own = entry(j) + channel;
            own[at.k()] *= since.factor();
            if (RANK_TWO)
                own[at.b()] *= since.factor();
            since.pass({*own});
        }
        notes.decays[channel] = since.decay();
    }

    DEVICE void append_keys()
    {
        const EntryLayout at = ring.layout();
#pragma unroll 1
        for (int row = 0; row < feed.rows(); row++)
            if (const int channel = THREADS - 1 - threadIdx.x; channel < K) {
                const Staged<K, FORM> &staged = memory.rows[row];
                float *to = appended(row) + channel;
                watch(to[0] = staged.decay[channel].change);
                watch(to[at.k()] = staged.k[channel]);
                if (RANK_TWO)
                    watch(to[at.b()] = staged.b[channel]);
            }
    }

    // The next tile is on its way meanwhile, unless a fold needs its room.
    DEVICE void take_tile(int part)
    {
        const auto order_next = [&] {
            if ((part + 1) * SLICE < band.width)
                tile_of(part + 1).order(job);
        };
        Tile tile = tile_of(part);
        tile.expect(job);
        if (part > 0) {
            await_copies();
            __syncthreads();
        }
        State state;
        tile.take(state);
        __syncthreads();
        if (!folds)
            order_next();
        const int column = part * SLICE + State::first_column();
        if (count > 0)
            add_entries(state, column);

        // A draft's rows come after the fold, and those of any other step before it.
        if (!(folds && is_draft()))
            take_rows(state, column);
        if (__builtin_expect(folds, false)) {
            watch(state.size());
            tile.put(state);
            __syncthreads();
            tile.store(launch.view(job.to ? job.to : job.from));
            if (is_draft()) {
                tile.reread(state);
                take_rows(state, column);
            }
            __syncthreads();
            order_next();
        }
    }

    // `column` is this lane's first in the band, here and below.
    DEVICE void add_entries(State &state, int column) const
    {
        const EntryLayout at = ring.layout();
        state.shrink(notes.decays);
#pragma unroll 1
        for (int j = 0; j < count; j++) {
            state.add(1, entry(j) + at.k(), entry(j)[at.u() + column]);
            if (RANK_TWO)
                state.add(1, entry(j) + at.b(), entry(j)[at.w() + column]);
        }
    }

    DEVICE void take_rows(State &state, int column)
    {
        const EntryLayout at = ring.layout();
        const OutputColumn outputs(launch, job, band, column + State::own_column(),
                                   State::writes_column());
#pragma unroll 1
        for (int row = 0; row < feed.rows(); row++) {
            Step<State> step;
            step.read(state, memory.rows[row]);
            float output[] = {
                step.solve(memory.rows[row], outputs.column, uses_delta<FORM>(launch.call))};
            outputs.store(memory.rows + row, 1, output);
            watch(step.u + step.w); // all of the state reaches w
            if (appends() && State::writes_column()) {
                appended(row)[at.u() + outputs.column] = step.u;
                if (RANK_TWO)
                    appended(row)[at.w() + outputs.column] = step.w;
            }
            if (!appends() || row + 1 < feed.rows())
                step.write(state, memory.rows[row]);
        }
    }

    // A commit replays a draft that went wrong, to learn whether the part that it keeps did.
    DEVICE void move_cursor(const Cursor &old) const
    {
        Cursor next{folds ? 0 : count, 0, 0, folds ? job.from != nullptr : old.has_folded};
        if (!is_draft())
            next.count += folds ? 0 : feed.rows();
        else if (job.to || !__syncthreads_or(trouble != 0))
            next.drafted = feed.rows();
        if (job.to)
            report_end(launch, job, trouble);
        ring.set_cursors(job.head, band, next);
    }

    DEVICE void watch(float x)
    {
        trouble = fmaf(x, 0, trouble);
    }

    const Launch &launch;
    const OwnSequence &sequence;
    const Job &job;
    Notes &notes;
    const Band band;
    const ChannelRing<K, FORM> ring;
    const BlockMemory<K, FORM> memory;
    const Feed<K, FORM> feed;
    int count; // of the committed entries
    bool folds;
    float trouble = 0; // NaN once something is not finite
};

template <int K, Form FORM>
__global__ void __launch_bounds__(THREADS, K > 64 ? 4 : 7)
    deferred_channel_steps(const __grid_constant__ Launch launch,
                           const __grid_constant__ Sharing sharing)
{
    // There are no registers to spare for the job.
    __shared__ Job job;
    __shared__ typename ChannelStep<K, FORM>::Notes notes;
    const OwnSequence sequence(launch, sharing);
    if (threadIdx.x == 0) {
        job = sequence.run<true>(launch, blockIdx.y, launch.call.longest);
        if (!launch.has_initial(sequence.index))
            job.from = nullptr;
        if (blockIdx.x == 0)
            count_tokens(launch, job, sequence.offset);
    }
    __syncthreads();
    ChannelStep<K, FORM>(launch, sharing, sequence, job, notes).run();
}

constexpr size_t MOST_ENTRY_BYTES =
    CHANNEL_ENTRIES * (3 * MOST_RING_CHANNELS + 2 * WIDEST) * sizeof(float);

template <int K, Form FORM>
constexpr Kernel STEP = Kernel::of<K, FORM, StateTile<K, SLICE>>(deferred_channel_steps<K, FORM>);

// By rank two or not, and by wide keys or not.
const Kernel STEPS[2][2] = {
    {STEP<64, Form::PER_CHANNEL>, STEP<MOST_RING_CHANNELS, Form::PER_CHANNEL>},
    {STEP<64, Form::RANK_TWO>, STEP<MOST_RING_CHANNELS, Form::RANK_TWO>}};

} // namespace

cudaError_t load_channel_steps()
{
    for (const auto &kernels : STEPS)
        for (const Kernel &kernel : kernels)
            if (const cudaError_t result = kernel.load(MOST_ENTRY_BYTES))
                return result;
    return load_channel_decode();
}

void run_channel_steps(Queue &queue, const Launch &launch)
{
    const Call &call = launch.call;
    if (can_decode_channels(call))
        return run_channel_decode(queue, launch);
    const op_shape &shape = call.shape;
    const EntryLayout layout(shape, key_floats(shape), call.form == Form::RANK_TWO);
    const dim3 blocks(divide_up(shape.value_dim, WIDEST), shape.value_heads, call.sequences);
    STEPS[layout.rank_two][layout.keys > 64].run(queue, launch, blocks, staged_rows(call),
                                                 CHANNEL_ENTRIES * layout.floats() * sizeof(float));
}

} // namespace recurd

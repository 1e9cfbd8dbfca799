// One block's step with deferred writes on a [K, V] state, as ring.cuh describes them.
//
// The state streams past once, and meets the k and q of all the step's rows; a fold happens on the
// way. Then a thread takes each column through the rows, in which the ring's entries and the
// earlier rows enter by their overlaps k_j.k and k_j.q.
#pragma once

#include "kernels/cuda/recurrent/recurrent.cuh"
#include "kernels/cuda/recurrent/ring.cuh"
#include "kernels/cuda/recurrent/state_stream.cuh"

namespace recurd::recurrent
{

// For a step of up to ROWS rows.
template <class Element, int ROWS>
class Deferrer
{
  public:
    static constexpr int K = MOST_RING_CHANNELS;
    using Stream = StateStream<Element>;

    struct alignas(128) RingCopy {
        float keys[RING_ENTRIES][K];
        float u[RING_ENTRIES][WIDEST]; // times the entry's decay since

        // With each row's k and q. The step's own rows follow the committed entries.
        alignas(16) float2 overlaps[RING_ENTRIES][ROWS];
        CursorInbox<THREADS / WARP> cursor;
    };

    DEVICE Deferrer(const Launch &launch, const OwnSequence &sequence, const Job &job,
                    const Sharing &sharing, Band band, RingCopy &copy)
        : launch(launch), job(job), band(band), slot(sequence.slot), copy(copy),
          ring(launch,
               offset_beside(sequence.offset, sequence.slot, launch.call.states.ring_slot_bytes)),
          memory(sharing), feed(launch, job, sequence.offset, band, memory),
          stream(launch, job, band, memory.state)
    {
    }

    DEVICE void run()
    {
        copy.cursor.order(ring, job.head, band.first);
        commit_copies();
        stream.start();
        feed.stage(0, feed.rows());
        await_groups_but<Stream::DEPTH>();
        cursor = copy.cursor.take();
        if (__builtin_expect(launch.call.states.accepted || !job.from, false))
            settle_last_advance();
        folds = ring.exists() && cursor.count + feed.rows() > cursor.capacity(slot, key_head());
        order_entries();
        if (folds) {
            await_copies();
            weigh_entries();
        }
        __syncthreads();
        read_state();
        if (!folds)
            weigh_entries();
        if (ring.exists())
            append_keys_and_gates();
        find_overlaps();
        __syncthreads();
        if (int(threadIdx.x) < band.width)
            take_rows(threadIdx.x);
        if (ring.exists())
            move_cursor();
        feed.finish();
    }

  private:
    static constexpr Form FORM = Form::PER_HEAD;
    static constexpr int RUN = Stream::RUN;

    // As a Step sees a thread that has one column to itself.
    struct Column {
        static constexpr int COLUMNS = 1, RUN = 1;

        DEVICE static float total(const float (&x)[1])
        {
            return x[0];
        }
    };

    // Eight threads share the key of an entry.
    DEVICE static int own_entry()
    {
        return threadIdx.x / 8;
    }

    DEVICE static int own_channel(int i)
    {
        return 32 * i + threadIdx.x % 8 * 4;
    }

    // The first row's k and q, and so on.
    DEVICE const float *staged_vector(int index) const
    {
        return index % 2 ? memory.rows[index / 2].q : memory.rows[index / 2].k;
    }

    DEVICE bool is_stored(int i) const
    {
        return 32 * i < key_floats(launch.call.shape);
    }

    DEVICE int key_head() const
    {
        return launch.key_head(job.head);
    }

    // `column` is in the band.
    DEVICE Page &page(int column = 0) const
    {
        return ring.page(job.head, band.first + column);
    }

    // Takes in the accepted part of a draft or, if the sequence starts from zero, clears the slot.
    DEVICE void settle_last_advance()
    {
        cursor.count = cursor.count_with_accepted(launch, job.sequence);
        if (job.from || !ring.exists())
            return;
        cursor = {};
        const op_shape &shape = launch.call.shape;
        for (int row = stream.group(); job.to && row < shape.key_dim; row += stream.groups())
            if (stream.column() < band.width)
                store_quad(static_cast<Element *>(job.to) + row * shape.value_dim + band.first +
                               stream.column(),
                           {});
        if (int(threadIdx.x) * NARROW < band.width)
            page(threadIdx.x * NARROW).reset_arrivals();
    }

    // The entry of the step's first row.
    DEVICE int first_entry() const
    {
        return folds ? 0 : cursor.count;
    }

    DEVICE void order_entries()
    {
        if (lane_index() < cursor.count)
            gate = page().gates[cursor.count - 1 - lane_index()];
        if (own_entry() < cursor.count) {
            const float *key = ring.key(key_head(), cursor, own_entry());
#pragma unroll
            for (int i = 0; i < K / 32; i++)
                if (is_stored(i))
                    copy_async<16>(shared_address(&copy.keys[own_entry()][own_channel(i)]),
                                   key + own_channel(i));
        }
        if (stream.has_columns())
#pragma unroll 1
            for (int j = stream.group(); j < cursor.count; j += stream.groups())
                copy_async<16>(shared_address(&copy.u[j][stream.column()]),
                               ring.u(job.head, band.first + stream.column(), j));
    }

    // Each thread scales what it has copied.
    DEVICE void weigh_entries()
    {
        const float sum = running_sum(gate), weight = expf(sum);
        gate_sum = __shfl_sync(ALL_LANES, sum, RING_ENTRIES - 1);
#pragma unroll 1
        for (int passed = 0; passed < cursor.count - 1; passed += stream.groups()) {
            const int j = passed + stream.group(), later = cursor.count - 1 - j;
            const float since = __shfl_sync(ALL_LANES, weight, max(later - 1, 0));
            float *u = &copy.u[j][stream.column()];
            if (later > 0)
                store_quad(u, scaled(load_quad(u), since));
        }
    }

    // Leaves this thread's shares of S_0'k and S_0'q, for each row, in the stream's buffer.
    DEVICE void read_state()
    {
        const Decay decay = Decay::of(gate_sum);
        float4 shares[2 * ROWS] = {};
        stream.for_each_run([&](typename Stream::Run &run, int row) {
            if (folds && cursor.count > 0)
                fold(run, row, decay);
#pragma unroll
            for (int i = 0; i < 2 * ROWS; i++) {
                const float4 x = load_quad(staged_vector(i) + row);
#pragma unroll
                for (int r = 0; r < RUN; r++)
                    add_scaled(shares[i], run[r], (&x.x)[r]);
            }
        });
#pragma unroll
        for (int i = 0; i < 2 * ROWS; i++)
            stream.own(i) = shares[i];
    }

    // A draft may do this too: it changes how the slot holds its state, but not the state.
    DEVICE void fold(typename Stream::Run &run, int row, Decay decay)
    {
#pragma unroll
        for (float4 &s : run)
            s = {decay(s.x), decay(s.y), decay(s.z), decay(s.w)};
#pragma unroll 4
        for (int j = 0; j < cursor.count; j++) {
            const float4 k = load_quad(&copy.keys[j][row]),
                         u = load_quad(&copy.u[j][stream.column()]);
#pragma unroll
            for (int r = 0; r < RUN; r++)
                add_scaled(run[r], u, (&k.x)[r]);
        }
        stream.write_back(run);
    }

    DEVICE void find_overlaps() const
    {
        const int entry = own_entry(), first = first_entry();
        const float *key =
            entry < first ? copy.keys[entry] : memory.rows[min(entry - first, ROWS - 1)].k;
        float4 quads[K / 32];
#pragma unroll
        for (int i = 0; i < K / 32; i++)
            quads[i] = is_stored(i) ? load_quad(key + own_channel(i)) : float4{};
        if (int(threadIdx.x) / WARP * (WARP / 8) + 1 >= first + feed.rows())
            return;
        float overlaps[2 * ROWS];
#pragma unroll
        for (int vector = 0; vector < 2 * ROWS; vector++) {
            float4 sums{};
#pragma unroll
            for (int i = 0; i < K / 32; i++)
                add_products(sums, quads[i], load_quad(staged_vector(vector) + own_channel(i)));
            overlaps[vector] = sum_of(sums);
        }
        sum_apart<8>(overlaps,
                     [&](int vector, float sum) { (&copy.overlaps[entry][0].x)[vector] = sum; });
    }

    DEVICE void take_rows(int column)
    {
        const OutputColumn outputs(launch, job, band, column, true);
        const int first = first_entry();
        const float weight = folds ? 1 : expf(gate_sum);
        float2 sums[ROWS]; // the state so far, along each row's k and q
#pragma unroll
        for (int t = 0; t < ROWS; t++)
            sums[t] = {weight * stream.total(2 * t, column),
                       weight * stream.total(2 * t + 1, column)};
#pragma unroll 4
        for (int j = 0; j < first; j++) {
            const float u = copy.u[j][column];
#pragma unroll
            for (int t = 0; t < ROWS; t++)
                sums[t] = {fmaf(copy.overlaps[j][t].x, u, sums[t].x),
                           fmaf(copy.overlaps[j][t].y, u, sums[t].y)};
        }
        float u[ROWS], o[ROWS];
#pragma unroll
        for (int t = 0; t < ROWS; t++) {
            const Staged<K, FORM> &row = memory.rows[t];
            Step<Column> step{{sums[t].x}, {sums[t].y}};
            o[t] = step.solve(row, column, uses_delta<FORM>(launch.call));
            u[t] = step.u;
            // All of S_0 reaches w, and the row adds at most |k| u to the state.
            watch(t < feed.rows() ? step.w + row.key_norm * step.u : 0);
            const Decay decay = row.scalars.decay;
#pragma unroll
            for (int later = t + 1; later < ROWS; later++) {
                const float2 overlap = copy.overlaps[min(first + t, RING_ENTRIES - 1)][later];
                sums[later] = {decay(sums[later].x, overlap.x * u[t]),
                               decay(sums[later].y, overlap.y * u[t])};
            }
        }
        outputs.store(memory.rows, feed.rows(), o);
        float *stored = ring.u(job.head, band.first + column, first);
#pragma unroll
        for (int t = 0; t < ROWS; t++)
            if (t < feed.rows() && ring.exists())
                stored[t * NARROW] = u[t];
    }

    // After the fold, if there is one, and before the step's rows.
    DEVICE Cursor settled() const
    {
        return folds ? Cursor{0, 0, (cursor.first_key + cursor.count) % RING_KEYS, true} : cursor;
    }

    DEVICE void append_keys_and_gates()
    {
        const int rows = feed.rows(), first = first_entry();
        if (band.first == 0 && job.head == key_head() * launch.group &&
            lane_index() < key_floats(launch.call.shape) / 4)
#pragma unroll 1
            for (int t = threadIdx.x / WARP; t < rows; t += THREADS / WARP)
                store_quad(ring.key(key_head(), settled(), first + t) + 4 * lane_index(),
                           load_quad(memory.rows[t].k + 4 * lane_index()));
        if (const int column = threadIdx.x / WARP * NARROW;
            column < band.width && lane_index() < rows)
            page(column).gates[first + lane_index()] = memory.rows[lane_index()].gate;
    }

    // A commit replays a draft that went wrong, to learn whether the part that it keeps did.
    DEVICE void move_cursor() const
    {
        Cursor next = settled();
        if (launch.speculates()) {
            next.drafted = feed.rows();
            report_end(launch, job, trouble);
        } else if (job.to) {
            next.count += feed.rows();
            next.drafted = 0;
            report_end(launch, job, trouble);
        } else {
            next.drafted = __syncthreads_or(trouble != 0) ? 0 : feed.rows();
        }
        if (int(threadIdx.x) * NARROW < band.width)
            page(threadIdx.x * NARROW).cursor = next;
    }

    DEVICE void watch(float x)
    {
        trouble = fmaf(x, 0, trouble);
    }

    const Launch &launch;
    const Job &job;
    const Band band;
    const int slot;
    RingCopy &copy;
    const Ring ring;
    const BlockMemory<K, FORM> memory;
    const Feed<K, FORM> feed;
    Stream stream;
    Cursor cursor; // as the block found it
    bool folds;
    float gate = 0; // of an entry: the last one's in lane 0
    float gate_sum = 0;
    float trouble = 0; // NaN once something is not finite
};

} // namespace recurd::recurrent

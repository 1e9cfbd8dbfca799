// The fused-recurrent kernel: row by row, in fp32, for any operator, type and head size. A warp
// keeps 16 columns of the state in registers: a lane has four of them, and four rows of every 32.
#pragma once

#include "kernels/cuda/edges.cuh"
#include "kernels/cuda/kernels.cuh"
#include "kernels/cuda/step.cuh"

namespace recurd::recurrent
{

constexpr int WARPS = SLICE / 16;
constexpr int THREADS = WARPS * WARP;

template <int K>
class State
{
  public:
    static constexpr int ROWS = K / 8, COLUMNS = 4, RUN = 4;

    DEVICE State(const Launch &launch, const Job &job, int first_column)
        : extent{launch.call.shape.key_dim, launch.columns(job)}, first(first_column + column(0))
    {
    }

    DEVICE void reset(const Job &job)
    {
        const float diagonal = job.kind == Job::TRANSITION ? TRANSITION_SCALE : 0;
#pragma unroll
        for (int i = 0; i < 4 * ROWS; i++)
            at(i / 4, i % 4) = row(i / 4) == first + i % 4 ? diagonal : 0;
    }

    template <class Element>
    DEVICE void load(const Element *from)
    {
        load_quads(rows, from, extent, [&](int i) { return int2{row(i), first}; });
    }

    template <class Element>
    DEVICE void store(Element *to) const
    {
        const Extent fresh{opaque(extent.rows), opaque(extent.columns)};
        store_quads(rows, to, fresh, [&](int i) { return int2{row(i), first}; });
    }

    // The largest magnitude.
    DEVICE float size()
    {
        return largest_magnitude<4 * ROWS>([&](int i) { return at(i / 4, i % 4); });
    }

    DEVICE static int row(int i)
    {
        return i / 4 * 32 + lane_index() / 4 * 4 + i % 4;
    }

    DEVICE static int column(int c)
    {
        return threadIdx.x / WARP * 16 + lane_index() % 4 * 4 + c;
    }

    DEVICE static int output_index()
    {
        return lane_index() / 4;
    }

    DEVICE static float sum(float x)
    {
        return lane_sum<4>(x);
    }

    DEVICE float &at(int i, int c)
    {
        return (&rows[i].x)[c];
    }

  private:
    Extent extent;
    int first;
    float4 rows[ROWS];
};

// A job's inputs, for the block that has one slice of it.
template <int K, Form FORM>
class Feed
{
  public:
    // With `edges`, the job is a whole run, and this block does its share of them.
    DEVICE Feed(const Launch &launch, const Job &job, int slice, bool edges)
        : launch(launch), call(launch.call), job(job), first_column(slice * SLICE),
          per_token(rows_per_token<FORM>(call)),
          edges(FORM != Form::DELTA_RULE && edges && job.kind != Job::BLANK)
    {
    }

    DEVICE int rows() const
    {
        return job.tokens * per_token;
    }

    DEVICE Row row(int index) const
    {
        return Row(job.first_token, index, per_token);
    }

    // The block must wait for itself before it uses them.
    DEVICE void stage(int first, int count, Staged<K, SLICE, FORM> *to) const
    {
        if (convolves()) {
            for (int i = 0; i < count; i++)
                convolve(row(first + i), to[i]);
            __syncthreads();
        }
        for (int i = warp_index(); i < count; i += WARPS)
            stage_row(launch, job, row(first + i), first_column, to[i], convolves());
    }

    // After the last row.
    DEVICE void finish() const
    {
        if (convolves() && call.states.final_window)
            move_window();
        if (edges && job.head == 0 && first_column == 0)
            Edges(launch, opaque(job.sequence)).keep_spare(threadIdx.x, THREADS);
    }

  private:
    DEVICE bool convolves() const
    {
        return edges && call.shape.conv_width > 0;
    }

    // Shares out a row's channels of q and k, and this block's of v, among the threads. It calls
    // visit(input, index among the staged ones, offset in the token, whether there is such a one).
    template <class Visit>
    DEVICE void for_each_channel(int step, Visit visit) const
    {
#pragma unroll 3
        for (int i = opaque(threadIdx.x); i < 2 * K + SLICE; i += THREADS) {
            const op_input input = op_input(i / K);
            const int index = i % K, channel = input == OP_V ? first_column + index : index;
            visit(input, index, head_offset(call.shape, input, job.head, step) + channel,
                  channel < (input == OP_V ? call.shape.value_dim : call.shape.key_dim));
        }
    }

    DEVICE void convolve(Row row, Staged<K, SLICE, FORM> &to) const
    {
        const Edges edges(launch, opaque(job.sequence));
        for_each_channel(row.step, [&](op_input input, int index, int offset, bool present) {
            (input == OP_Q   ? to.q
             : input == OP_K ? to.k
                             : to.v)[index] =
                present ? edges.convolved(input, offset, row.token - job.first_token) : 0;
        });
    }

    // The channels of v are this block's alone, but several read those of q and k.
    DEVICE void move_window() const
    {
        const Edges edges(launch, opaque(job.sequence));
        const int readers = call.shape.value_heads / call.shape.key_heads * launch.slices();
        const bool last = edges.leaves_last(launch.key_head(job.head), readers);
        for (int step = 0; step < per_token; step++)
            for_each_channel(step, [&](op_input input, int, int offset, bool present) {
                if (present && (input == OP_V || (last && (input == OP_K || step == 0))))
                    edges.move_window(input, offset);
            });
    }

    const Launch &launch;
    const advance &call;
    const Job &job;
    const int first_column;
    const int per_token;
    const bool edges;
};

// Takes all of a job's rows. loaded(state) is called before the first.
template <int K, Form FORM, class Loaded>
DEVICE void run_job(const Launch &launch, const Job &job, int slice, bool edges, Loaded loaded)
{
    using Staged = recurd::Staged<K, SLICE, FORM>;
    constexpr int ROOM = (28 << 10) / sizeof(Staged), BATCH = ROOM >= 16 ? 16 : ROOM >= 8 ? 8 : 4;
    constexpr bool MAY_BE_BF16 = FORM != Form::DELTA_RULE;
    __shared__ Staged staged[BATCH];
    const Feed<K, FORM> feed(launch, job, slice, edges);
    State<K> state(launch, job, slice * SLICE);
    if (job.from)
        with_state_type<MAY_BE_BF16>(launch, job.from, [&](auto *from) { state.load(from); });
    else
        state.reset(job);
    for (int done = 0; done < feed.rows(); done += BATCH) {
        const int count = min(BATCH, feed.rows() - done);
        if (done > 0)
            __syncthreads();
        feed.stage(done, count, staged);
        __syncthreads();
        if (done == 0)
            loaded(state);
        if (float *to = chunk_state_before(launch, job, feed.row(done)))
            state.store(to);
        for (int i = 0; i < count; i++)
            run_row(launch, job, state, feed.row(done + i), slice * SLICE, staged[i]);
    }
    if (job.to)
        with_state_type<MAY_BE_BF16>(launch, job.to, [&](auto *to) { state.store(to); });
    report_end(launch, job, state.size());
    feed.finish();
}

// The run and slice of a block, where each has its own. Neighbouring blocks take neighbouring
// memory: the slices of a head, then the heads of a sequence.
struct OwnSlice {
    int sequence;
    int head;
    int index;

    DEVICE explicit OwnSlice(const Launch &launch)
    {
        const unsigned slices = launch.slices(), heads = launch.call.shape.value_heads;
        const unsigned run = blockIdx.x / slices;
        sequence = run / heads;
        head = run % heads;
        index = blockIdx.x % slices;
    }

    static unsigned blocks(const Launch &launch)
    {
        return unsigned(launch.call.sequences) * launch.call.shape.value_heads * launch.slices();
    }
};

HOST_DEVICE constexpr int resident_blocks(int key_dim)
{
    return key_dim <= 64 ? 5 : key_dim <= 128 ? 4 : 2;
}

// A decode step of one sequence is so short that each further test in it shows.
inline Form leanest_form(const op_shape &shape)
{
    const bool simplest = is_plain_delta_rule(shape) && !shape.conv_width && !shape.spare_bytes;
    return simplest ? Form::DELTA_RULE : form_of(shape.kind);
}

} // namespace recurd::recurrent

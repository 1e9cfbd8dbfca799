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

template <int K, Form FORM>
class Worker
{
  public:
    DEVICE Worker(const Launch &launch, const Job &job, int slice)
        : launch(launch), call(launch.call), job(job), first_column(slice * SLICE),
          per_token(rows_per_token<FORM>(call)), state(launch, job, first_column)
    {
    }

    // With `edges`, the job is a whole run, and this block does its share of them.
    DEVICE void run(bool edges)
    {
        __shared__ Staged<K, SLICE, FORM> staged[BATCH];
        const bool convolves = edges && call.shape.conv_width > 0;
        if (job.from)
            with_type(job.from, [&](auto *from) { state.load(from); });
        else
            state.reset(job);
        const int rows = job.tokens * per_token;
        for (int done = 0; done < rows; done += BATCH) {
            const int count = min(BATCH, rows - done);
            if (float *to = chunk_state_before(launch, job, row(done)))
                state.store(to);
            if (done > 0)
                __syncthreads();
            if (convolves) {
                for (int i = 0; i < count; i++)
                    convolve(row(done + i), staged[i]);
                __syncthreads();
            }
            for (int i = warp_index(); i < count; i += WARPS)
                stage_row(launch, job, row(done + i), first_column, staged[i], convolves);
            __syncthreads();
            for (int i = 0; i < count; i++)
                run_row(launch, job, state, row(done + i), first_column, staged[i]);
        }
        if (job.to)
            with_type(job.to, [&](auto *to) { state.store(to); });
        report_end(launch, job, state.size());
        if (convolves && call.states.final_window)
            move_window();
        if (edges && job.head == 0 && first_column == 0)
            Edges(launch, job.sequence).keep_spare(threadIdx.x, THREADS);
    }

  private:
    // Rows staged at a time.
    static constexpr int BATCH = sizeof(Staged<K, SLICE, FORM>) * 16 <= 28 << 10  ? 16
                                 : sizeof(Staged<K, SLICE, FORM>) * 8 <= 28 << 10 ? 8
                                                                                  : 4;

    DEVICE Row row(int index) const
    {
        return Row(job.first_token, index, per_token);
    }

    template <class Void, class Use>
    DEVICE void with_type(Void *pointer, Use use)
    {
        with_state_type<FORM != Form::DELTA_RULE>(launch, pointer, use);
    }

    // Shares out a row's channels of q and k, and this block's of v, among the threads. It calls
    // visit(input, index among the staged ones, offset in the token, whether there is such a one).
    template <class Visit>
    DEVICE void for_each_channel(int step, Visit visit) const
    {
#pragma unroll 3
        for (int i = threadIdx.x; i < 2 * K + SLICE; i += THREADS) {
            const op_input input = op_input(i / K);
            const int index = i % K, channel = input == OP_V ? first_column + index : index;
            visit(input, index, head_offset(call.shape, input, job.head, step) + channel,
                  channel < (input == OP_V ? call.shape.value_dim : call.shape.key_dim));
        }
    }

    DEVICE void convolve(Row row, Staged<K, SLICE, FORM> &to) const
    {
        const Edges edges(launch, job.sequence);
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
        const Edges edges(launch, job.sequence);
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
    State<K> state;
};

} // namespace recurd::recurrent

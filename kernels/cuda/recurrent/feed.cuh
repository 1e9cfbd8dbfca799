// A job's inputs for one block of the recurrent kernel, with the work of conv.cuh if that is
// fused.
#pragma once

#include "kernels/cuda/recurrent/bands.cuh"

namespace recurd::recurrent
{

// THREADS threads share the work, and have barrier number BARRIER to themselves.
template <int K, Form FORM, int BARRIER = 0>
class Feed
{
  public:
    // The offset of the `slot` matters only to a fused convolution and the spare bytes.
    DEVICE Feed(const Launch &launch, const Job &job, const int64_t &slot, Band band,
                const BlockMemory<K, FORM> &memory)
        : launch(launch), call(launch.call), job(job), band(band), memory(memory), slot(slot),
          warp(uniform(thread() / WARP))
    {
    }

    DEVICE int rows() const
    {
        return job.tokens * rows_per_token<FORM>(call);
    }

    // A barrier must follow. Rows that are convolved all come at once.
    DEVICE void stage(int first, int count) const
    {
        const bool convolved = convolves();
        if (convolved)
            convolve_all();
        const Stager<K, FORM> stager(launch, job, band, convolved);
        if (BARRIER > 0 && rows() == 1)
            return stager.stage_one(memory.rows[0], warp);
        if (BARRIER > 0)
            await_earlier_kernels();
        stager.stage(first, count, memory.rows, warp, THREADS / WARP);
    }

    // After the last row.
    DEVICE void finish() const
    {
        if (convolves() && moves_window(launch) && came_last())
            move_windows();
        if (call.inputs[OP_SPARE].data && has_conv() && job.head == 0 && band.first == 0)
            conv().keep_spare(thread(), THREADS);
    }

  private:
    DEVICE static int thread()
    {
        return threadIdx.x % THREADS;
    }

    DEVICE Conv conv() const
    {
        return {launch, job.sequence, slot, slot};
    }

    DEVICE bool has_conv() const
    {
        return launch.fuses_conv && job.kind != Job::BLANK;
    }

    DEVICE bool convolves() const
    {
        return call.shape.conv_width > 0 && has_conv();
    }

    DEVICE static bool &came_last()
    {
        __shared__ bool among_readers;
        return among_readers;
    }

    // The blocks that read a key head's window.
    DEVICE unsigned readers() const
    {
        return launch.group * gridDim.x;
    }

    // The windows are as in the daemon's slots: dense, in fp32, and beside the state.
    DEVICE Fetched<MAX_TAPS - 1> fetch_window(int channel, bool present) const
    {
        const void *windows = call.states.windows.initial;
        const int rows = present && windows ? call.shape.conv_width - 1 : 0;
        const int stride = call.shape.conv_channels;
        return {{in_slot(windows, slot), RECURD_F32, 0},
                0,
                (call.shape.conv_width - 2) * stride + channel,
                -stride,
                [&](int back) { return back < rows; }};
    }

    // Once nothing reads this channel of the old window any more.
    DEVICE void keep_window(int channel, const Window &window) const
    {
        const int rows = call.shape.conv_width - 1;
        if (float *windows = static_cast<float *>(call.states.windows.final))
#pragma unroll
            for (int back = 0; back < MAX_TAPS - 1; back++)
                if (back < rows)
                    in_global(in_slot(
                        windows, slot))[(rows - 1 - back) * call.shape.conv_channels + channel] =
                        window.inputs[back];
    }

    DEVICE void convolve_all() const
    {
#pragma unroll 1
        for (int step = 0; step < rows_per_token<FORM>(call); step++)
#pragma unroll 1
            for (int index = opaque(thread()); index < max(K, WIDEST); index += THREADS)
                convolve(step, index);
        NamedBarrier{BARRIER, THREADS}.sync();
        if (moves_window(launch) && thread() == THREADS - 1)
            came_last() = arrives_last(conv().arrivals(launch.key_head(job.head)), readers());
    }

    // Channel `index` of each of q, k and the band's v. Those of v are this block's alone, so their
    // window moves on at once.
    DEVICE void convolve(int step, int index) const
    {
        constexpr op_input INPUTS[] = {OP_Q, OP_K, OP_V};
        const auto present = [&](op_input input) {
            return index < (input == OP_V ? band.width : call.shape.key_dim);
        };
        const auto offset = [&](op_input input) {
            return launch.head_offset(input, job.head, step) + index +
                   (input == OP_V ? band.first : 0);
        };
        const auto fetch = [&](op_input input, int token) {
            return fetch_element(call.inputs[input], job.first_token + token, offset(input),
                                 present(input) && token < job.tokens);
        };
        Filter::Raw raw[3];
        Fetched<MAX_TAPS - 1> stored[3];
        Fetched<1> next[3];
#pragma unroll
        for (const op_input input : INPUTS) {
            const int channel = launch.first_channels[input] + offset(input);
            raw[input] = Filter::fetch(call, channel, present(input));
            stored[input] = fetch_window(channel, present(input));
            next[input] = fetch(input, 0);
        }
        Window windows[] = {Window::of(stored[OP_Q]), Window::of(stored[OP_K]),
                            Window::of(stored[OP_V])};
        const Filter filters[] = {{call, raw[OP_Q]}, {call, raw[OP_K]}, {call, raw[OP_V]}};
#pragma unroll 1
        for (int token = 0; token < job.tokens; token++) {
            Staged<K, FORM> &row = memory.rows[token * rows_per_token<FORM>(call) + step];
            const float x[] = {next[OP_Q][0], next[OP_K][0], next[OP_V][0]};
            if (token + 1 < job.tokens)
#pragma unroll
                for (const op_input input : INPUTS)
                    next[input] = fetch(input, token + 1);
#pragma unroll
            for (const op_input input : INPUTS)
                if (index < (input == OP_V ? WIDEST : K))
                    row.channels(input)[index] = rounded(
                        call.inputs[OP_Q].dtype, filters[input].take(windows[input], x[input]));
        }
        if (present(OP_V))
            keep_window(launch.first_channels[OP_V] + offset(OP_V), windows[OP_V]);
        if (present(OP_K) && moves_window(launch))
#pragma unroll
            for (const op_input input : {OP_Q, OP_K})
                memory.windows[step][input][index] = windows[input];
    }

    DEVICE void move_windows() const
    {
#pragma unroll 1
        for (int step = 0; step < rows_per_token<FORM>(call); step++)
#pragma unroll 1
            for (int index = thread(); index < call.shape.key_dim; index += THREADS)
#pragma unroll
                for (const op_input input : {OP_Q, OP_K})
                    keep_window(launch.first_channels[input] +
                                    launch.head_offset(input, job.head, step) + index,
                                memory.windows[step][input][index]);
    }

    const Launch &launch;
    const Call &call;
    const Job &job;
    const Band band;
    const BlockMemory<K, FORM> memory;
    const int64_t &slot;
    const int warp;
};

} // namespace recurd::recurrent

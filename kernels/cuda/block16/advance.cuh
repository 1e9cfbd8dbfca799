// An advancing warp: its 16 columns of the state and of the outputs, through the prepared blocks.
#pragma once

#include "kernels/cuda/block16/channel_advance.cuh"
#include "kernels/cuda/block16/head_advance.cuh"

namespace recurd::blockwise
{

template <class T, int K, Form FORM>
class Advancer
{
  public:
    using Stage = blockwise::Stage<K, FORM>;

    DEVICE Advancer(const Launch &launch, Header<K, FORM> &header, const Roles &roles, int warp)
        : launch(launch), call(launch.call), header(header), job(header.current.job), roles(roles),
          warp(warp)
    {
    }

    // The job is `described` while its state is on the way.
    DEVICE void run(const NamedBarrier &described)
    {
        state.load(launch, job, extent(), first_column());
        described.meet();
        const int per_token = rows_per_token<FORM>(call), chunk_rows = CHUNK * per_token;
        while (done < job.tokens * per_token) {
            int end = job.tokens * per_token;
            if (__builtin_expect(leaves_states(job), false)) {
                if (done % chunk_rows == 0)
                    leave_states(launch, job, done / per_token, [&](const StateView &to) {
                        state.template store<false>(to, extent(), first_column());
                    });
                end = min(end, done - done % chunk_rows + chunk_rows);
            }
            with_case<T, K, FORM>(launch, false,
                                  [&](auto which, auto) { sweep<decltype(which)>(end); });
            if (done < end)
                with_case<T, K, FORM>(launch, true, [&](auto which, auto is_rare) {
                    if constexpr (decltype(is_rare)::value)
                        take_rare_block<decltype(which)>();
                });
        }
        finish();
    }

  private:
    static constexpr bool RANK_TWO = FORM == Form::RANK_TWO;
    static constexpr int FEWEST_THREADS = SLICE / BLOCK * WARP;

    DEVICE int slice_column() const
    {
        return blockIdx.y * launch.slice_columns;
    }

    DEVICE int first_column() const
    {
        return slice_column() + warp * BLOCK;
    }

    DEVICE Extent extent() const
    {
        return {opaque(call.shape.key_dim), opaque(launch.columns(job))};
    }

    DEVICE Stage &stage() const
    {
        return header.stage(call, turn);
    }

    template <class C, bool CAREFUL>
    DEVICE auto block()
    {
        if constexpr (gates_channels(FORM))
            return ChannelBlock<C, CAREFUL, FORM>(call, stage(), state, warp);
        else
            return HeadBlock<C, CAREFUL>(call, header, stage(), state, warp);
    }

    // Takes blocks up to row `end`, or up to one that is careful or overflows.
    template <class C>
    DEVICE void sweep(int end)
    {
        do {
            roles.prepared(turn).sync();
            const bool careful = (C::SOLVES || IS_HALF<T>)&&stage().careful;
            if (__builtin_expect(careful || !block<C, false>().take(Unscaled{}), false))
                return;
            release(!C::SOLVES && !C::OUTPUTS);
        } while (done < end);
    }

    template <class C>
    DEVICE void take_rare_block()
    {
        if constexpr (!IS_HALF<T>)
            block<C, true>().take(Unscaled{});
        else if (!stage().careful)
            take_scaled(block<C, false>(), false);
        else if constexpr (gates_channels(FORM))
            block<C, true>().take(Unscaled{}); // its operands are in bf16
        else
            take_scaled(block<C, true>(), C::SOLVES);
        took_care |= stage().careful;
        if (threadIdx.x == 0)
            count_careful_chunk(launch);
        release(!C::SOLVES);
    }

    // The first try may leave the state as it is, if an overflow would show in U. The next brings
    // the largest of this warp's numbers near 2^8, and very long or short keys may need yet more
    // room.
    template <class Block>
    DEVICE void take_scaled(const Block &block, bool may_fit)
    {
        constexpr int BIAS = 127, TARGET = 8, STEP = 10, LAST_TRY = 3, FURTHEST = 100;
        Scale scale{1, 1, false};
#pragma unroll 1
        for (int turn = !may_fit;; turn++) {
            if (turn > 0) {
                const float size = warp_size();
                const int excess = (__float_as_int(size) >> 23) - BIAS - TARGET + (turn - 1) * STEP;
                const int shift = min(max(excess, -FURTHEST), BIAS - 1);
                scale = {__int_as_float((BIAS - shift) << 23), __int_as_float((BIAS + shift) << 23),
                         turn == LAST_TRY || !isfinite(size)};
                state.scale(scale.down);
            }
            const bool taken = block.take(scale);
            if (turn > 0)
                state.scale(scale.up);
            if (taken)
                return;
        }
    }

    // The largest magnitude in this warp's columns of the state and of V.
    DEVICE float warp_size() const
    {
        const Fragment v = stage().tiles.v.block(warp).load_transposed();
        return largest_in_warp(largest_magnitude<9>(
            [&](int i) { return i < 8 ? element_of<T>(v, i) : state.size(); }));
    }

    DEVICE void release(bool follows_decay)
    {
        if (!RANK_TWO && follows_decay)
            follow_decay();
        roles.released(turn).arrive();
        turn = turn + 1 < roles.stages ? turn + 1 : 0;
        done += BLOCK;
    }

    // Without a delta key, M is the diagonal of these products.
    DEVICE void follow_decay()
    {
#pragma unroll
        for (int i = 0; i < divide_up(K, FEWEST_THREADS); i++)
            decays[i] *= stage().notes.decay_of((threadIdx.x + i * FEWEST_THREADS) % K);
    }

    DEVICE void store_transition(float *diagonal) const
    {
#pragma unroll
        for (int i = 0; i < divide_up(K, FEWEST_THREADS); i++)
            if (const int channel = threadIdx.x + i * FEWEST_THREADS;
                channel < call.shape.key_dim && threadIdx.x < FEWEST_THREADS)
                diagonal[channel] = decays[i];
    }

    DEVICE void finish()
    {
        const Workspace &workspace = launch.workspace;
        state.finish(launch, job, extent(), first_column(), gates_channels(FORM) && took_care);
        if (!RANK_TWO && launch.diagonal && blockIdx.y == 0)
            if (const int link = workspace.offsets.find(job.to, launch.workers); link >= 0)
                store_transition(workspace.transitions[link]);
    }

    const Launch &launch;
    const Call &call;
    Header<K, FORM> &header;
    const Job &job;
    const Roles roles;
    const int warp;
    int turn = 0; // among the stages
    int done = 0; // rows
    bool took_care = false;
    State<T, K> state;
    float decays[2] = {1, 1};
};

} // namespace recurd::blockwise

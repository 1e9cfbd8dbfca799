// An advancing warp: its 16 columns of the state and of the outputs, through the prepared blocks.
// All of them are held transposed, so that each is the left operand of the next product.
#pragma once

#include "kernels/cuda/block16/sm90/narrow_wgmma.cuh"
#include "kernels/cuda/block16/sm90/stage.cuh"
#include "kernels/cuda/block16/state.cuh"

namespace recurd::channels
{

template <class C>
class Advancer
{
  public:
    DEVICE Advancer(const Launch &launch, Shared<C> &shared, int warp)
        : launch(launch), call(launch.call), shared(shared), warp(warp)
    {
    }

    DEVICE void run()
    {
        for (;;) {
            shared.loaded[blocks % C::LOAD_BARRIERS].wait(blocks / C::LOAD_BARRIERS % 2);
            if (uniform(notes().span.rows) == Notes<C>::FINISHED)
                return;
            run_job();
        }
    }

  private:
    // How many rows of E A and E Q read the state.
    static constexpr int READERS = (C::SOLVES + C::OUTPUTS) * BLOCK;

    static constexpr uint32_t JOB_IS_DONE = ~0U; // in place of flags; it ends a sweep

    DEVICE Notes<C> &notes() const
    {
        return shared.notes[stage.index];
    }

    DEVICE auto &strips(int panel = 0) const
    {
        return shared.strips[stage.index][panel];
    }

    DEVICE int first_column() const
    {
        return blockIdx.y * C::K + warp * BLOCK;
    }

    DEVICE Extent extent() const
    {
        return {opaque(call.shape.key_dim), opaque(launch.columns(notes().job))};
    }

    DEVICE void run_job()
    {
        const Job &job = notes().job;
        if (const StateView from = launch.source(job);
            state.is_square(from, extent(), first_column()))
            state.load_square(from, first_column());
        else
            state.load(launch, job, extent(), first_column());
        wgmma::pin<C::K / 2>(state.s);
        if constexpr (C::OUTPUTS)
            aim_outputs(job);
        transition = 1;
        uint32_t all_flags = 0; // of the blocks that began a sweep
        for (uint32_t flags = await_flags(stage); flags != JOB_IS_DONE;) {
            if (C::OUTPUTS && __builtin_expect(flags & LEAVES_STATES, false))
                leave_states(launch, notes().job, notes().span.first - notes().job.first_token,
                             [&](const StateView &to) {
                                 state.template store<false>(to, extent(), first_column());
                             });
            all_flags |= flags;
            flags = C::SOLVES && __builtin_expect(flags & IS_CAREFUL, false)
                        ? sweep<C::SOLVES>(flags)
                        : sweep<false>(flags);
        }

        if (C::OUTPUTS && uniform(notes().flags) & CHECKS_WARMUP)
            check_brief_warmup();
        else
            state.finish(launch, notes().job, extent(), first_column(), all_flags & IS_CAREFUL);
        if constexpr (!C::SOLVES && !C::OUTPUTS)
            store_transition();
        release();
    }

    DEVICE void release()
    {
        shared.released[stage.index].arrive_as_warp();
        stage.advance();
        blocks++;
    }

    // Of a block, once it is ready.
    DEVICE uint32_t await_flags(Turn<C::STAGES> turn) const
    {
        shared.ready[turn.index].wait(turn.parity);
        return uniform(shared.notes[turn.index].flags);
    }

    // Takes blocks in one way, in a loop that has nothing else in it. Returns the flags of the
    // block that it stops at. The job's last block is not released.
    template <bool CAREFUL>
    DEVICE uint32_t sweep(uint32_t flags)
    {
        do {
            if constexpr (!C::SOLVES && !C::OUTPUTS)
                transition *= notes().decay_of(threadIdx.x % C::K);
            if constexpr (CAREFUL)
                flags = take_carefully(flags);
            else
                flags = take_plainly(flags);
            if (flags != JOB_IS_DONE)
                release();
        } while ((flags & (LEAVES_STATES | IS_CAREFUL)) == (CAREFUL ? IS_CAREFUL : 0));
        return flags;
    }

    // These return the next block's flags.

    DEVICE uint32_t take_plainly(uint32_t flags)
    {
        float read[2 * 8] = {}; // ((E A) S)' and then ((E Q) S)', or the one that is needed
        if constexpr (READERS > 0) {
#pragma unroll
            for (int first = 0; first < C::KEY_BLOCKS; first += Panel::BLOCKS) {
                Fragment s[Panel::BLOCKS];
#pragma unroll
                for (int c = 0; c < Panel::BLOCKS; c++)
                    s[c] = state.operand(first + c);
                wgmma::pin(s);
                wgmma::begin();
#pragma unroll
                for (int c = 0; c < Panel::BLOCKS; c++)
                    start_reading(read, s[c], first + c, first + c > 0);
            }
            commit();
        }
        const Fragment v = values();
        decay_state();
        if constexpr (READERS > 0) {
            wgmma::wait();
            wgmma::pin<READERS / 2>(read);
        }
        return finish_block<false>(read, v, flags);
    }

    // To nearly the accuracy of fp32: the state and the delta keys are in two parts each. An error
    // in (E Q) S is not fed back, so the high parts are enough there.
    DEVICE uint32_t take_carefully(uint32_t flags)
    {
        order_values();
        float read[2 * 8] = {}, low_terms[8];
#pragma unroll
        for (int c = 0; c < C::KEY_BLOCKS; c++) {
            const SplitBlock<bf16> split(state.s + 8 * c);
            Fragment s[] = {split.high, split.low};
            wgmma::pin(s);
            wgmma::begin();
            start_reading(read, s[0], c, c > 0);
            wgmma::multiply_rows<BLOCK>(low_terms, s[1], key_block(Part::EA, c), c > 0);
            wgmma::multiply_rows<BLOCK>(low_terms, s[0], key_block(Part::EA_LOW, c), true);
            commit();
            wgmma::wait<C::PANELS - 1>(); // which frees registers for the next parts
            wgmma::pin<C::K / 2>(state.s);
        }
        decay_state();
        wgmma::wait();
        wgmma::pin<READERS / 2>(read);
        wgmma::pin<8>(low_terms);
#pragma unroll
        for (int i = 0; i < 8; i++)
            read[i] += low_terms[i];
        return finish_block<true>(read, ordered_values(), flags);
    }

    // Without the barrier, ptxas spreads the products out among the work that follows them.
    DEVICE static void commit()
    {
        wgmma::commit();
        __syncwarp();
    }

    // 16 of the channels.
    DEVICE wgmma::Operand key_block(Part rows, int block) const
    {
        return wgmma::Operand(strips().holding(rows).panel())
            .moved(block / Panel::BLOCKS * sizeof strips())
            .block_column(block % Panel::BLOCKS);
    }

    DEVICE void start_reading(float *read, const Fragment &s, int block, bool adds) const
    {
        wgmma::multiply_rows<READERS>(read, s, key_block(C::SOLVES ? Part::EA : Part::EQ, block),
                                      adds);
    }

    DEVICE void decay_state()
    {
#pragma unroll
        for (int c = 0; c < C::KEY_BLOCKS; c++)
            state.decay_block(c, notes().decay[4 * c + lane_index() % 4]);
        wgmma::pin<C::K / 2>(state.s);
    }

    // The products for the outputs would have to wait behind the update. ptxas keeps them before it
    // only if their results are stored before it too.
    template <bool CAREFUL>
    DEVICE uint32_t finish_block(float *read, const Fragment &v, uint32_t flags)
    {
        Floats u = {};
        if constexpr (C::SOLVES)
            notes().template solve<C, CAREFUL>(read, v, u);
        float *o = read + READERS / 2 - 8;
        if constexpr (C::OUTPUTS) {
            notes().template add_own_rows<C, CAREFUL>(o, v, u);
            own_block().store_transposed(pack_block<bf16>(
                [&](int i) { return o[i] * notes().template output_factor<C>(call.options, i); }));
        }
        start_update<CAREFUL>(v, u);

        // The wait for the next block hides that for the outputs.
        const uint4 outputs = C::OUTPUTS ? own_unit(lane_index() / 2, lane_index() % 2) : uint4{};
        Turn<C::STAGES> next = stage;
        next.advance();
        const uint32_t next_flags = flags & ENDS_JOB ? JOB_IS_DONE : await_flags(next);
        if constexpr (C::OUTPUTS)
            store_outputs(outputs, flags);
        wgmma::wait();
        wgmma::pin<C::K / 2>(state.s);
        return next_flags;
    }

    // The next share has taken the job's last block from zero, and so has dropped all of the state
    // but what that block wrote. This state is needed no more, so it can become the dropped part.
    DEVICE void check_brief_warmup()
    {
        const float whole = largest_in_warp(state.size());

        // The factor is -1. Were it a constant, ptxas would take the two sizes for the same.
        state.scale(copysignf(1, -whole));
        wgmma::pin<C::K / 2>(state.s);
        if (C::SOLVES && __builtin_expect(uniform(notes().flags) & IS_CAREFUL, false)) {
            __syncwarp();
            order_values();
            write_from_zero<true>(ordered_values());
        } else {
            write_from_zero<false>(values());
        }
        if (!(largest_in_warp(state.size()) <= whole / 512))
            notes().job.warmup->refuted = true;
    }

    // Adds what the block would write into a state of zero.
    template <bool CAREFUL>
    DEVICE void write_from_zero(const Fragment &v)
    {
        Floats nothing = {}, u = {};
        if constexpr (C::SOLVES)
            notes().template solve<C, CAREFUL>(nothing, v, u);
        start_update<CAREFUL>(v, u);
        wgmma::wait();
        wgmma::pin<C::K / 2>(state.s);
    }

    // U always has both parts, for the reason that Written gives.
    template <bool CAREFUL>
    DEVICE void start_update(const Fragment &v, const Floats &u)
    {
        const SplitBlock<bf16> written(u);
        Fragment parts[] = {written.high, written.low}, values[] = {v};
        if (C::SOLVES)
            wgmma::pin(parts);
        if (!C::DELTA)
            wgmma::pin(values);
        wgmma::begin();
        if constexpr (!C::DELTA) {
            start_writing(values[0], Part::DK);
            if (CAREFUL)
                start_writing(values[0], Part::DK_LOW);
        }
        if constexpr (C::SOLVES) {
            constexpr Part KEYS = C::DELTA ? Part::DK : Part::DB;
            if (CAREFUL)
                start_writing(parts[0], C::DELTA ? Part::DK_LOW : Part::DB_LOW);
            start_writing(parts[1], KEYS);
            start_writing(parts[0], KEYS);
        }
        commit();
    }

    // Starts S' += x R.
    DEVICE void start_writing(const Fragment &x, Part rows)
    {
        const wgmma::Operand operand(strips().holding(rows).panel(), sizeof strips());
        if constexpr (C::PANELS == 1)
            wgmma::multiply<bf16>(state.s, x, operand, true);
        else
            wgmma::multiply_add<bf16>(state.s, x, operand);
    }

    // This warp's block of V'.
    DEVICE Fragment values() const
    {
        return strips(warp / Panel::BLOCKS).v.block(warp % Panel::BLOCKS).load_transposed();
    }

    // Eight columns of a row in a block that only this warp uses. The gap puts the two halves of a
    // row in different banks.
    DEVICE uint4 &own_unit(int row, int half) const
    {
        return shared.own_blocks[warp][row + half * (BLOCK + 4)];
    }

    DEVICE BlockAddress own_block() const
    {
        return {shared_address(&own_unit(lane_index() % BLOCK, lane_index() / BLOCK))};
    }

    // Starts to copy this warp's columns of V there, since a careful block has given up their
    // strip.
    DEVICE void order_values() const
    {
        const int row = lane_index() / 2, half = lane_index() % 2;
        const int column = first_column() + half * 8;
        const bool present = (row < notes().value_rows) & (column < call.shape.value_dim);
        const int64_t offset = row * call.inputs[OP_V].token_stride + column;
        copy_async<16>(shared_address(&own_unit(row, half)),
                       notes().values + (present ? offset : 0), present);
    }

    DEVICE Fragment ordered_values() const
    {
        await_copies();
        __syncwarp();
        return own_block().load_transposed();
    }

    // Of a block's outputs, each lane stores eight columns of one token.
    DEVICE void aim_outputs(const Job &job)
    {
        const op_shape &shape = call.shape;
        const int row = lane_index() / 2 - BLOCK - (job.warms_up ? BRIEF_WARMUP : 0);
        const int column = first_column() + lane_index() % 2 * 8;
        output = static_cast<bf16 *>(call.output) +
                 (int64_t(job.first_token + row) * shape.value_heads + job.head) * shape.value_dim +
                 column;
        outputs_left = column < shape.value_dim ? job.tokens - row : 0;
        block_stride = uniform(opaque(BLOCK * shape.value_heads * shape.value_dim));
    }

    DEVICE void store_outputs(const uint4 &columns, uint32_t flags)
    {
        output += block_stride;
        outputs_left -= BLOCK;
        if (outputs_left > 0 && !(flags & WARMS_UP))
            *reinterpret_cast<uint4 *>(in_global(output)) = columns;
    }

    // If the job is a link's, M's diagonal.
    DEVICE void store_transition() const
    {
        const Workspace &workspace = launch.workspace;
        const int link = workspace.offsets.find(notes().job.to, launch.workers);
        if (link >= 0 && blockIdx.y == 0 && int(threadIdx.x) < call.shape.key_dim)
            workspace.transitions[link][threadIdx.x] = transition;
    }

    const Launch &launch;
    const Call &call;
    Shared<C> &shared;
    const int warp;
    Turn<C::STAGES> stage;
    unsigned blocks = 0; // that have been released
    State<bf16, C::K> state;
    float transition; // of one channel, across the job so far
    bf16 *output;     // this lane's, in the last block
    int outputs_left; // tokens, from that one on
    int block_stride;
};

} // namespace recurd::channels

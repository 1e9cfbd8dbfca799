// An advancing warp: its 16 columns of the state and of the outputs, through the prepared blocks.
// All of them are held transposed, so that each is the left operand of the next product.
#pragma once

#include "kernels/cuda/block16/inverse.cuh"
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
        if (const StateView from = launch.source(job); state.is_square(from, extent()))
            state.load_square(from, first_column());
        else
            state.load(launch, job, extent(), first_column());
        wgmma::pin<C::K / 2>(state.s);
        if constexpr (C::OUTPUTS)
            aim_outputs(job);
        float transition = 1; // of one channel, across the job so far

        for (uint32_t flags = await_flags(stage);; release()) {
            if (C::OUTPUTS && __builtin_expect(flags & LEAVES_STATES, false))
                leave_states(launch, notes().job, notes().span.first - notes().job.first_token,
                             [&](const StateView &to) {
                                 state.template store<false>(to, extent(), first_column());
                             });
            if constexpr (!C::SOLVES && !C::OUTPUTS)
                transition *= channel_decay(notes().decay, threadIdx.x % C::K);
            const bool ends_job = flags & ENDS_JOB;
            take_block(flags);
            if (ends_job)
                break;
        }

        state.finish(launch, notes().job, extent(), first_column());
        if constexpr (!C::SOLVES && !C::OUTPUTS)
            store_transition(transition);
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

    // Replaces the block's `flags` with the next one's, if the job has another.
    DEVICE void take_block(uint32_t &flags)
    {
        if constexpr (C::SOLVES)
            if (__builtin_expect(flags & NEEDS_CARE, false))
                return take_carefully(flags);
        take_plainly(flags);
    }

    DEVICE void take_plainly(uint32_t &flags)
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
        decay_state();
        const Fragment v =
            strips(warp / Panel::BLOCKS).v.block(warp % Panel::BLOCKS).load_transposed();
        if constexpr (READERS > 0) {
            wgmma::wait();
            wgmma::pin<READERS / 2>(read);
        }
        finish_block<false>(read, v, flags);
    }

    // To nearly the accuracy of fp32: the state and the rows that read it are in two parts each.
    DEVICE void take_carefully(uint32_t &flags)
    {
        const Fragment v = fetch_values();
        float read[2 * 8] = {}, along_low[8];
#pragma unroll
        for (int first = 0; first < C::KEY_BLOCKS; first += 2) {
            const Split split[] = {Split(state.s + 8 * first), Split(state.s + 8 * first + 8)};
            Fragment s[] = {split[0].high, split[0].low, split[1].high, split[1].low};
            wgmma::pin(s);
            wgmma::begin();
#pragma unroll
            for (int i = 0; i < 4; i++)
                start_reading(read, s[i], first + i / 2, first + i > 0);
#pragma unroll
            for (int i = 0; i < 2; i++)
                wgmma::multiply_rows<BLOCK>(along_low, s[2 * i], key_block(strips().v, first + i),
                                            first + i > 0);
            wgmma::commit();
            wgmma::wait();
            wgmma::pin<C::K / 2>(state.s);
        }
        wgmma::pin<READERS / 2>(read);
        wgmma::pin<8>(along_low);
#pragma unroll
        for (int i = 0; i < 8; i++)
            read[i] += along_low[i];
        decay_state();
        finish_block<true>(read, v, flags);
        if (threadIdx.x == 0)
            count_careful_chunk(launch);
    }

    // Without the barrier, ptxas spreads the products out among the work that follows them.
    DEVICE static void commit()
    {
        wgmma::commit();
        __syncwarp();
    }

    // 16 channels, given the strip that has the first 64.
    DEVICE wgmma::Operand key_block(Strip &first, int block) const
    {
        return wgmma::Operand(first.panel())
            .moved(block / Panel::BLOCKS * sizeof strips())
            .block_column(block % Panel::BLOCKS);
    }

    DEVICE void start_reading(float *read, const Fragment &s, int block, bool adds) const
    {
        wgmma::multiply_rows<READERS>(read, s,
                                      key_block(C::SOLVES ? strips().a : strips().q, block), adds);
    }

    DEVICE void decay_state()
    {
#pragma unroll
        for (int c = 0; c < C::KEY_BLOCKS; c++)
            state.decay_block(c, notes().decay[4 * c + lane_index() % 4]);
        wgmma::pin<C::K / 2>(state.s);
    }

    // The products for the outputs come before the update, behind which they would have to wait.
    template <bool CAREFUL>
    DEVICE void finish_block(float *read, const Fragment &v, uint32_t &flags)
    {
        Floats u = {};
        if constexpr (C::SOLVES)
            solve<CAREFUL>(read, v, u);

        // Rounding errors pile up in a state that is erased far more than it is written, as a huge
        // initial one is. So the update always takes both parts of U.
        const Split written(u);
        Fragment parts[] = {written.high, written.low}, values[] = {v};
        float *o = read + READERS / 2 - 8;
        if constexpr (C::OUTPUTS && !C::DELTA)
            add_product<CAREFUL>(o, values[0], QUERY_KEY);
        if constexpr (C::OUTPUTS && C::SOLVES) {
            constexpr int TRIANGLE = C::DELTA ? QUERY_KEY : QUERY_B;
            add_product<CAREFUL>(o, parts[0], TRIANGLE);
            if (CAREFUL)
                add_product<false>(o, parts[1], TRIANGLE);
        }
        if constexpr (C::OUTPUTS)
            wgmma::pin<8>(o);
        if (C::SOLVES)
            wgmma::pin(parts);
        if (!C::DELTA)
            wgmma::pin(values);
        wgmma::begin();
        if constexpr (!C::DELTA) {
            start_writing(values[0], strips().gates[0]);
            if (CAREFUL)
                start_writing(values[0], strips().gates[1]);
        }
        if constexpr (C::DELTA)
            start_writing<CAREFUL>(parts, strips().gates[0], strips().gates[1]);
        if constexpr (C::RANK_TWO)
            start_writing<CAREFUL>(parts, strips().b, strips().k);
        commit();

        if constexpr (C::OUTPUTS)
            store_outputs(o);
        if (!(flags & ENDS_JOB)) {
            Turn<C::STAGES> next = stage;
            next.advance();
            flags = await_flags(next);
        }
        wgmma::wait();
        wgmma::pin<C::K / 2>(state.s);
    }

    // U', each row times what it writes with.
    template <bool CAREFUL>
    DEVICE void solve(const float *along_key, const Fragment &v, Floats &u) const
    {
#pragma unroll
        for (int i = 0; i < 8; i++)
            u[i] = C::DELTA ? element_of<bf16>(v, i) - notes().erase.across(i) * along_key[i]
                            : along_key[i];
        if constexpr (C::RANK_TWO)
            add_product<CAREFUL>(u, v, DELTA_K);
        if (CAREFUL)
            substitute(notes().solved, u);
        else
            multiply_transposed<bf16>(u, pack_floats<bf16>(u), notes().inverse.right_operand());
#pragma unroll
        for (int i = 0; i < 8; i++)
            u[i] *= C::DELTA ? notes().write.across(i) : 1;
    }

    template <bool CAREFUL>
    DEVICE void add_product(float *sums, const Fragment &x, int triangle) const
    {
        if (CAREFUL)
            multiply_transposed<bf16>(sums, x, notes().triangles[triangle].low.load());
        multiply_transposed<bf16>(sums, x, notes().triangles[triangle].high.load());
    }

    // Starts S' += x R, given the strip that has R's first 64 channels.
    DEVICE void start_writing(const Fragment &x, Strip &rows)
    {
        const wgmma::Operand operand(rows.panel(), sizeof strips());
        if constexpr (C::PANELS == 1)
            wgmma::multiply<bf16>(state.s, x, operand, true);
        else
            wgmma::multiply_add<bf16>(state.s, x, operand);
    }

    template <bool CAREFUL>
    DEVICE void start_writing(const Fragment (&parts)[2], Strip &high, Strip &low)
    {
        if (CAREFUL)
            start_writing(parts[0], low);
        start_writing(parts[1], high);
        start_writing(parts[0], high);
    }

    // This warp's block of V', whose strip a careful block has given up.
    DEVICE Fragment fetch_values() const
    {
        const advance_tensor &tensor = call.inputs[OP_V];
        const Job &job = notes().job;
        const TokenSpan span = notes().span;
        const int column = opaque(first_column());
        const int columns = job.kind == Job::STATE ? call.shape.value_dim - column : 0;
        const uint16_t *corner = in_global(static_cast<const uint16_t *>(tensor.data)) +
                                 span.first * tensor.token_stride +
                                 (launch.head_offset(OP_V, job.head) + column);
        Fragment block{};
#pragma unroll
        for (int i = 0; i < 8; i++)
            if (fragment_column(i) < span.rows && fragment_row(i) < columns)
                block.pairs[i / 2] |=
                    corner[fragment_column(i) * tensor.token_stride + fragment_row(i)]
                    << i % 2 * 16;
        return block;
    }

    // Of a block's outputs, each lane stores eight columns of one token.
    DEVICE void aim_outputs(const Job &job)
    {
        const op_shape &shape = call.shape;
        const int row = lane_index() / 2, column = first_column() + lane_index() % 2 * 8;
        output = static_cast<bf16 *>(call.output) +
                 (int64_t(job.first_token + row) * shape.value_heads + job.head) * shape.value_dim +
                 column;
        outputs_left = column < shape.value_dim ? job.tokens - row : 0;
    }

    DEVICE void store_outputs(const float *o)
    {
        // The gap puts the two halves of a row in different banks.
        const auto place = [&](int row, int half) {
            return &shared.outputs[warp][row + half * (BLOCK + 4)];
        };
        BlockAddress{shared_address(place(lane_index() % BLOCK, lane_index() / BLOCK))}
            .store_transposed(pack_block<bf16>([&](int i) {
                return o[i] * (C::DELTA ? notes().query.across(i) : call.options.scale);
            }));
        __syncwarp();
        const uint4 part = *place(lane_index() / 2, lane_index() % 2);
        if (outputs_left > 0)
            *reinterpret_cast<uint4 *>(in_global(output)) = part;
        output += BLOCK * call.shape.value_heads * call.shape.value_dim;
        outputs_left -= BLOCK;
    }

    // If the job is a link's, M's diagonal.
    DEVICE void store_transition(float transition) const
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
    bf16 *output;
    int outputs_left; // tokens, from this lane's on
};

} // namespace recurd::channels

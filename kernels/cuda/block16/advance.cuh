// An advancing warp: its 16 columns of the state and of the outputs, through the prepared blocks.
#pragma once

#include "kernels/cuda/block16/careful.cuh"

namespace recurd::blockwise
{

template <class T, int K, Form FORM>
class Advancer
{
  public:
    using Stage = blockwise::Stage<K, FORM>;

    DEVICE Advancer(const Launch &launch, Header<K> &header, Stage *stages, const Roles &roles,
                    int warp)
        : launch(launch), call(launch.call), header(header), job(header.current.job),
          stages(stages), roles(roles), warp(warp)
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
            if (uses_delta<FORM>(call))
                launch.has_outputs() ? sweep<true, true>(end) : sweep<true, false>(end);
            else
                launch.has_outputs() ? sweep<false, true>(end) : sweep<false, false>(end);
            if (done < end) {
                take_carefully(stages[turn]);
                if (threadIdx.x == 0)
                    count_careful_chunk(launch);
                release(launch.diagonal);
            }
        }
        finish();
    }

  private:
    static constexpr bool RANK_TWO = FORM == Form::RANK_TWO;
    static constexpr int KEY_BLOCKS = K / BLOCK;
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

    // Takes blocks up to row `end`, or up to one that needs care.
    template <bool HAS_DELTA, bool OUTPUTS>
    DEVICE void sweep(int end)
    {
        do {
            Stage &stage = stages[turn];
            roles.prepared(turn).sync();
            if (__builtin_expect(!apply<HAS_DELTA, OUTPUTS>(stage), false))
                return;
            release(!HAS_DELTA && !OUTPUTS);
        } while (done < end);
    }

    DEVICE void release(bool follows_decay)
    {
        if (!RANK_TWO && follows_decay)
            follow_decay(stages[turn]);
        roles.released(turn).arrive();
        turn = turn + 1 < roles.stages ? turn + 1 : 0;
        done += BLOCK;
    }

    // ((E A) S)' and ((E Q) S)', in one pass over the state.
    template <bool HAS_DELTA, bool OUTPUTS>
    DEVICE void read_state(Stage &stage, float *along_key, float *o) const
    {
        pipelined<KEY_BLOCKS>(
            [&](int i) {
                return FragmentPair{HAS_DELTA ? stage.delta_keys().right_operand(i) : Fragment{},
                                    OUTPUTS ? stage.tiles.q.right_operand(i) : Fragment{}};
            },
            [&](int i, const FragmentPair &rows) {
                const Fragment s = state.operand(i);
                if (HAS_DELTA)
                    multiply_transposed<T>(along_key, s, rows.first);
                if (OUTPUTS)
                    multiply_transposed<T>(o, s, rows.second);
            });
    }

    // Changes nothing, and returns false, if the block needs care or an operand of any warp
    // overflows.
    template <bool HAS_DELTA, bool OUTPUTS>
    DEVICE bool apply(Stage &stage)
    {
        const bool careful = stage.careful;
        float along_key[8] = {}, o[8] = {};
        read_state<HAS_DELTA, OUTPUTS>(stage, along_key, o);

        // These are all transposed, like the state.
        const Fragment v = stage.tiles.v.block(warp).load_transposed();
        if constexpr (RANK_TWO)
            multiply_transposed<T>(along_key, v, stage.delta_k.right_operand());
        float u[8];
#pragma unroll
        for (int i = 0; i < 8; i++)
            u[i] = RANK_TWO    ? along_key[i]
                   : HAS_DELTA ? element_of<T>(v, i) - stage.erase.across(i) * along_key[i]
                               : element_of<T>(v, i);
        if (HAS_DELTA)
            multiply_transposed<T>(u, pack_floats<T>(u), stage.inverse.right_operand());
        const Fragment plain = HAS_DELTA ? pack_floats<T>(u) : v;
#pragma unroll
        for (int i = 0; i < 8; i++)
            u[i] *= RANK_TWO ? 1 : stage.write.across(i);
        const Fragment written = pack_floats<T>(u);

        if (careful)
            return false;
        if constexpr (IS_HALF<T>) {
            RangeWatch<T> range;
            range.see(plain);
            range.see(written);
            const float size = largest_magnitude<8>([&](int i) { return o[i]; });
            if (roles.among_advancing().any(range.overflowed() || !isfinite(size)))
                return false;
        }

        if (OUTPUTS) {
#pragma unroll
            for (int i = 0; i < 8; i++)
                o[i] *= RANK_TWO ? 1 : stage.query.across(i);
            multiply_transposed<T>(o, RANK_TWO ? v : plain, stage.query_key.right_operand());
            if constexpr (RANK_TWO)
                multiply_transposed<T>(o, plain, stage.query_b.right_operand());
            leave_outputs(stage, o, v);
        }
        const Fragment rest =
            pack_block<T>([&](int i) { return u[i] - element_of<T>(written, i); });
        update<HAS_DELTA && !IS_HALF<T>>(stage, v, written, rest);
        return true;
    }

    // Rounding errors pile up in a state that is erased far more than it is written, as a huge
    // initial one is. In bf16 that passes the bound, unless the `rest` of U is added too.
    template <bool WITH_REST>
    DEVICE void update(Stage &stage, const Fragment &v, const Fragment &u, const Fragment &rest)
    {
#pragma unroll
        for (int i = 0; i < KEY_BLOCKS; i++) {
            float *s = state.s + 8 * i;
            float4 decay;
            if constexpr (gates_channels(FORM))
                decay = stage.decay[4 * i + lane_index() % 4];
            else
                decay.x = decay.y = decay.z = decay.w = stage.decay[0].x;
            state.decay_block(i, decay);
            Fragment keys = stage.written_keys().block(i).load_transposed();
            if constexpr (RANK_TWO) {
                multiply_transposed<T>(s, v, keys);
                keys = stage.tiles.b.block(i).load_transposed();
            }
            multiply_transposed<T>(s, u, keys);
            if constexpr (WITH_REST)
                multiply_transposed<T>(s, rest, keys);
        }
    }

    DEVICE void leave_outputs(Stage &stage, float (&o)[8], const Fragment &v) const
    {
#pragma unroll
        for (float &x : o)
            x *= call.options.scale;
        if constexpr (FORM == Form::PER_HEAD) {
            if (call.inputs[OP_SKIP].data) {
#pragma unroll
                for (int i = 0; i < 8; i++)
                    o[i] += header.parameters[warp * BLOCK + fragment_row(i)] * element_of<T>(v, i);
            }
            if (call.inputs[OP_Z].data) {
                const Fragment z = stage.tiles.z.block(warp).load_transposed();
#pragma unroll
                for (int i = 0; i < 8; i++)
                    o[i] *= silu(element_of<T>(z, i));
            }
        }
        __syncwarp();
        stage.tiles.v.block(warp).store_transposed(pack_floats<T>(o));
    }

    // A stage with a gate per head, as a CarefulBlock sees it.
    struct Rows {
        const Stage &stage;

        DEVICE BlockAddress keys(int c) const
        {
            return stage.tiles.k.block(c);
        }

        DEVICE BlockAddress queries(int c) const
        {
            return stage.tiles.q.block(c);
        }

        DEVICE RowFactors factors(int row) const
        {
            return {stage.gate_sum.of[row], stage.key_scale.of[row], stage.query_scale.of[row],
                    stage.weight.of[row]};
        }
    };

    DEVICE void take_carefully(Stage &stage)
    {
        const Fragment v = stage.tiles.v.block(warp).load_transposed();
        float o[8];
        if constexpr (gates_channels(FORM))
            CarefulChannels<T, K, FORM>(launch, header, stage, roles, warp, done)
                .advance(state, v, o);
        else
            careful_block(stage).advance(state, v, o);
        if (launch.has_outputs())
            leave_outputs(stage, o, v);
    }

    // The coefficients take the place of the prepared triangles.
    DEVICE CarefulBlock<T, K, Rows> careful_block(Stage &stage) const
    {
        static_assert(sizeof(StateCoefficients) <= sizeof stage.triangle &&
                      sizeof(OutputCoefficients) <= sizeof stage.inverse + sizeof stage.query_key);
        const CarefulBlock<T, K, Rows> block({stage},
                                             reinterpret_cast<StateCoefficients &>(stage.triangle),
                                             reinterpret_cast<OutputCoefficients &>(stage.inverse),
                                             call.delta, launch.has_outputs());
        roles.among_advancing().sync();
        if (warp == 0)
            block.find_coefficients();
        roles.among_advancing().sync();
        return block;
    }

    // Without a delta key, M is the diagonal of these products.
    DEVICE void follow_decay(const Stage &stage)
    {
#pragma unroll
        for (int i = 0; i < divide_up(K, FEWEST_THREADS); i++)
            decays[i] *= stage.decay_of((threadIdx.x + i * FEWEST_THREADS) % K);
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
        state.finish(launch, job, extent(), first_column());
        if (!RANK_TWO && launch.diagonal && blockIdx.y == 0)
            if (const int link = workspace.offsets.find(job.to, launch.workers); link >= 0)
                store_transition(workspace.transitions[link]);
    }

    const Launch &launch;
    const Call &call;
    Header<K> &header;
    const Job &job;
    Stage *const stages;
    const Roles roles;
    const int warp;
    int turn = 0; // among the stages
    int done = 0; // rows
    State<T, K> state;
    float decays[2] = {1, 1};
};

} // namespace recurd::blockwise

// An advancing warp: its 16 columns of the state and of the outputs, through the prepared blocks.
#pragma once

#include "kernels/cuda/blockwise_stage.cuh"
#include "kernels/cuda/fragment_state.cuh"
#include "kernels/cuda/jobs.cuh"
#include "kernels/cuda/step.cuh"

#include <cfloat>

namespace recurd::blockwise
{

template <class T, int K>
struct State : FragmentState<T, K> {
    using Base = FragmentState<T, K>;

    // As a Step sees it.
    static constexpr int ROWS = K / 4, COLUMNS = 2, RUN = 2;

    DEVICE static int row(int i)
    {
        return i / 2 * 8 + lane_index() % 4 * 2 + i % 2;
    }

    DEVICE static int column(int c)
    {
        return threadIdx.x / WARP * BLOCK + lane_index() / 4 + 8 * c;
    }

    DEVICE static int output_index()
    {
        return lane_index() % 4;
    }

    DEVICE static float sum(float x)
    {
        return lane_sum<1, 4>(x);
    }

    DEVICE float &at(int i, int c)
    {
        return Base::s[i / 2 * 4 + 2 * c + i % 2];
    }

    // Whether `other` differs by no more than two runs on operands of type T do. Where gates differ
    // between channels, only this can show that a warmup dropped nothing that mattered.
    DEVICE bool agrees_with(const float *other, Extent extent, int first_column) const
    {
        constexpr float TOLERANCE = IS_HALF<T> ? 1.0f / 1024 : 1.0f / 128;
        const uint32_t largest = __reduce_max_sync(ALL_LANES, __float_as_uint(Base::size()));
        const float unit = 1 / fmaxf(__uint_as_float(largest), FLT_MIN);
        float excess = 0;
        Base::for_each_element(extent, first_column, [&](int i, int index) {
            const float own = Base::s[i] * unit, difference = other[index] * unit - own;
            excess += difference * difference - TOLERANCE * TOLERANCE * own * own;
        });
        return lane_sum(excess) <= 0;
    }
};

template <class T, int K, Form FORM>
class Advancer
{
  public:
    using Stage = blockwise::Stage<K, FORM>;

    DEVICE Advancer(const Launch &launch, Header<K> &header, const Roles &roles, int warp)
        : launch(launch), call(launch.call), header(header), job(header.job), roles(roles),
          warp(warp), per_token(rows_per_token<FORM>(call))
    {
    }

    DEVICE void run(Stage *stages)
    {
        state.reset(job, first_column());
        if (job.from)
            with_state_type(launch, job.from,
                            [&](auto *from) { state.load(from, extent(), first_column()); });
        const int total = job.tokens * per_token;
        for (int first = 0, index = 0; first < total; first += BLOCK) {
            if (float *to = chunk_state_before(launch, job, Row(job.first_token, first, per_token)))
                state.store(to, extent(), first_column());
            Stage &stage = stages[index];
            const int rows = min(BLOCK, total - first);
            roles.prepared(index).sync();
            if (__builtin_expect(stage.careful || !apply(stage, first, rows), false))
                step_through(stage, first, rows);
            if (FORM != Form::RANK_TWO && !launch.has_outputs())
                follow_decay(stage);
            roles.released(index).arrive();
            index = index + 1 < roles.stages ? index + 1 : 0;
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

    // ((E A) S)' and (E Q) S, in one pass over the state.
    template <bool ERASES, bool OUTPUTS>
    DEVICE void read_state(Stage &stage, float *erased, float *o) const
    {
#pragma unroll
        for (int i = 0; i < KEY_BLOCKS; i++) {
            const Fragment s = state.operand(i);
            if (ERASES)
                multiply_transposed<T>(erased, s, stage.erasers().block(i).load());
            if (OUTPUTS)
                multiply_transposed<T>(o, stage.tiles.q.block(i).load(), s);
        }
    }

    // Changes nothing, and returns false, if an operand of any warp overflows.
    DEVICE bool apply(Stage &stage, int first, int rows)
    {
        const bool erases = has_eraser<FORM>(call), outputs = launch.has_outputs();
        float erased[8] = {}, o[8] = {};
        if (erases && outputs)
            read_state<true, true>(stage, erased, o);
        else if (erases)
            read_state<true, false>(stage, erased, o);
        else if (outputs)
            read_state<false, true>(stage, erased, o);

        // These are all transposed, like the state.
        const Fragment v = stage.tiles.v.block(warp).load_transposed();
        if constexpr (RANK_TWO)
            multiply_transposed<T>(erased, v, stage.eraser_key.block().load());
        float u[8];
#pragma unroll
        for (int i = 0; i < 8; i++)
            u[i] = RANK_TWO ? erased[i] : element_of<T>(v, i) - stage.erase.across(i) * erased[i];
        if (erases)
            multiply_transposed<T>(u, pack_floats<T>(u), stage.inverse.block().load());
        const Fragment plain = pack_floats<T>(u);
#pragma unroll
        for (int i = 0; i < 8; i++)
            u[i] *= RANK_TWO ? 1 : stage.write.across(i);
        const Fragment written = pack_floats<T>(u);

        if constexpr (IS_HALF<T>) {
            RangeWatch<T> range;
            range.see(plain);
            range.see(written);
            const float size = largest_magnitude<8>([&](int i) { return o[i]; });
            if (roles.among_advancing().any(range.overflowed() || !isfinite(size)))
                return false;
        }

        const Fragment rest =
            pack_block<T>([&](int i) { return u[i] - element_of<T>(written, i); });
        if (erases && !IS_HALF<T>)
            update<true>(stage, v, written, rest);
        else
            update<false>(stage, v, written, rest);
        if (outputs) {
#pragma unroll
            for (int i = 0; i < 8; i++)
                o[i] *= RANK_TWO ? 1 : stage.query.down(i);
            multiply_transposed<T>(o, stage.query_key.block().load(), RANK_TWO ? v : plain);
            if constexpr (RANK_TWO)
                multiply_transposed<T>(o, stage.query_b.block().load(), plain);
            store_outputs(stage, o, first, rows);
        }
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
#pragma unroll
            for (int j = 0; j < 8; j++)
                s[j] *= (&decay.x)[j % 2 + j / 4 * 2];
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

    DEVICE void store_outputs(Stage &stage, float (&o)[8], int first, int rows) const
    {
#pragma unroll
        for (float &x : o)
            x *= call.options.scale;
        if constexpr (FORM == Form::PER_HEAD) {
            if (call.inputs[OP_SKIP].data) {
                const Fragment x = stage.tiles.v.block(warp).load();
#pragma unroll
                for (int i = 0; i < 8; i++)
                    o[i] +=
                        header.parameters[warp * BLOCK + fragment_column(i)] * element_of<T>(x, i);
            }
            if (call.inputs[OP_Z].data) {
                const Fragment z = stage.tiles.z.block(warp).load();
#pragma unroll
                for (int i = 0; i < 8; i++)
                    o[i] *= silu(element_of<T>(z, i));
            }
        }
        const Fragment packed = pack_floats<T>(o);
        const int value_dim = call.shape.value_dim, column = first_column() + fragment_column(0);
        const bool in_pairs = (uintptr_t(call.output) / 2 | value_dim) % 2 == 0;
#pragma unroll
        for (int side = 0; side < 2; side++) {
            const Row row(job.first_token, first + fragment_row(2 * side), per_token);
            const int count = fragment_row(2 * side) < rows && row.is_last ? value_dim - column : 0;
            uint16_t *to = static_cast<uint16_t *>(call.output) + column +
                           (int64_t(row.token) * call.shape.value_heads + job.head) * value_dim;
#pragma unroll
            for (const int offset : {0, 8}) {
                const uint32_t pair = packed.pairs[side + offset / 4];
                if (in_pairs && offset < count)
                    *reinterpret_cast<uint32_t *>(to + offset) = pair;
                if (!in_pairs && offset < count)
                    to[offset] = pair;
                if (!in_pairs && offset + 1 < count)
                    to[offset + 1] = pair >> 16;
            }
        }
    }

    // The plain recurrence in fp32, from the inputs as they came. It stages rows over the tiles.
    DEVICE void step_through(Stage &stage, int first, int rows)
    {
        using Staged = recurd::Staged<K, WIDEST, FORM>;
        constexpr int BATCH = sizeof stage.tiles / sizeof(Staged) >= 8 ? 8 : 4;
        static_assert(BATCH * sizeof(Staged) <= sizeof stage.tiles);
        Staged *staged = reinterpret_cast<Staged *>(&stage.tiles);
        const auto row = [&](int index) { return Row(job.first_token, first + index, per_token); };
#pragma unroll 1
        for (int done = 0; done < rows; done += BATCH) {
            const int count = min(BATCH, rows - done);
            roles.among_advancing().sync();
#pragma unroll 1
            for (int i = warp; i < count; i += roles.advancing)
                stage_row(launch, job, row(done + i), slice_column(), staged[i]);
            roles.among_advancing().sync();
#pragma unroll 1
            for (int i = 0; i < count; i++)
                run_row(launch, job, state, row(done + i), slice_column(), staged[i]);
        }
        if (threadIdx.x == 0)
            count_careful_chunk(launch);
    }

    // Without an eraser, M is the diagonal of these products.
    DEVICE void follow_decay(const Stage &stage)
    {
#pragma unroll
        for (int i = 0; i < divide_up(K, FEWEST_THREADS); i++)
            decays[i] *= stage.decay_of((threadIdx.x + i * FEWEST_THREADS) % K);
    }

    DEVICE void store_transition(float *m) const
    {
        const int key_dim = call.shape.key_dim;
#pragma unroll
        for (int i = 0; i < divide_up(K, FEWEST_THREADS); i++) {
            const int column = threadIdx.x + i * FEWEST_THREADS;
            for (int row = 0; row < key_dim && column < key_dim && threadIdx.x < FEWEST_THREADS;
                 row++)
                m[row * key_dim + column] = row == column ? decays[i] * TRANSITION_SCALE : 0;
        }
    }

    DEVICE void finish()
    {
        const Workspace &workspace = launch.workspace;
        if (job.to)
            with_state_type(launch, job.to,
                            [&](auto *to) { state.store(to, extent(), first_column()); });
        report_end(launch, job, state.size());
        if (job.warmup && launch.has_outputs() &&
            !state.agrees_with(workspace.starts[job.warmup - workspace.agenda->cuts], extent(),
                               first_column()))
            job.warmup->refuted = true;
        if (!RANK_TWO && launch.diagonal && blockIdx.y == 0)
            if (const int link = workspace.offsets.find(job.to, launch.workers); link >= 0)
                store_transition(workspace.transitions[link]);
    }

    const Launch &launch;
    const advance &call;
    Header<K> &header;
    const Job &job;
    const Roles roles;
    const int warp;
    const int per_token;
    State<T, K> state;
    float decays[2] = {1, 1};
};

} // namespace recurd::blockwise

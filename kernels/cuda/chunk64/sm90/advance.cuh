// The role of the Hopper kernel that holds the state, and takes it from chunk to chunk.
#pragma once

#include "kernels/cuda/chunk64/sm90/outputs.cuh"
#include "kernels/cuda/chunk64/state.cuh"

namespace recurd::hopper
{

template <class T, bool HAS_DELTA, bool OUTPUTS>
class AdvanceRole
{
  public:
    DEVICE AdvanceRole(const Launch &launch, const Maps &maps, Shared &shared, int group, int warp)
        : launch(launch), shared(shared), group(group),
          warp(warp), barrier{ADVANCE_BARRIERS + group, wgmma::GROUP},
          output(shared.o[group], maps.o, barrier, warp == 0)
    {
    }

    DEVICE void run()
    {
        for (;;) {
            notes().loaded.wait(cursor.parity);
            if (notes().finished)
                return await_stored_panels();
            run_job();
        }
    }

  private:
    DEVICE void run_job()
    {
        const Extent extent = state_extent<HAS_DELTA>(launch);
        const int group_column = slice_column<HAS_DELTA>() + group * SLICE;
        const int first_column = group_column + warp * BLOCK;
        __builtin_assume(first_column >= 0 && first_column <= extent.columns - BLOCK);

        // Every stage has a copy of its job, but a load from there is slow beside wgmma's.
        const Job &job = notes().job;
        const int first_token = uniform(job.first_token), tokens = uniform(job.tokens);
        const int output_column = uniform(job.head) * extent.columns + group_column;
        const bool watched = OUTPUTS && __any_sync(ALL_LANES, job.warmup || job.chunk_states);
        state.load(job, extent, first_column);
        if constexpr (!HAS_DELTA && OUTPUTS)
            finish = OutputFinish<T>(launch.call, job, first_column);
        transition = 1;

        int done = 0;
        for (;; done += CHUNK) {
            if (watched)
                state.show(launch, notes().job, done / CHUNK, extent, first_column);
            const auto send_previous = [&] {
                if (OUTPUTS && done > 0)
                    output.send(output_column, {first_token + done - CHUNK, CHUNK});
            };
            const bool sound =
                HAS_DELTA ? solve_through(send_previous) : add_through(send_previous);
            if (__builtin_expect(!sound, false))
                step_through(min(CHUNK, tokens - done));
            if (done + CHUNK >= tokens)
                break;
            release();
            notes().loaded.wait(cursor.parity);
        }

        if (OUTPUTS)
            output.send(output_column, {first_token + done, tokens - done});
        if (void *to = notes().job.to)
            state.store(to, extent, first_column);
        if constexpr (!HAS_DELTA && !OUTPUTS)
            store_transition();
        report_end(launch, notes().job, state.size());
        release();
    }

    // Starts (K S)' and (Q S)' on half of the state, which is as much as fits in registers twice.
    DEVICE void read_state(float *ks, float *qs, int panel)
    {
        const KeyPanels &keys = tiles().keys[panel];
        Fragment s[Panel::BLOCKS];
#pragma unroll
        for (int c = 0; c < Panel::BLOCKS; c++)
            s[c] = state.operand(panel * Panel::BLOCKS + c);
        wgmma::pin(s);
        wgmma::begin();
#pragma unroll
        for (int c = 0; c < Panel::BLOCKS; c++) {
            const bool adds = panel + c > 0;
            wgmma::multiply_transposed<T>(ks, s[c], wgmma::Operand(keys.k).block_column(c), adds);
            if constexpr (OUTPUTS)
                wgmma::multiply_transposed<T>(qs, s[c], wgmma::Operand(keys.q).block_column(c),
                                              adds);
        }
        wgmma::commit();
    }

    // Starts sums = x m', or sums += x m'.
    DEVICE static void multiply_by(float *sums, Fragment (&x)[CHUNK_BLOCKS], const Panel &m,
                                   bool adds)
    {
        wgmma::pin(x);
        wgmma::begin();
#pragma unroll
        for (int j = 0; j < CHUNK_BLOCKS; j++)
            wgmma::multiply_transposed<T>(sums, x[j], wgmma::Operand(m).block_column(j),
                                          adds || j > 0);
        wgmma::commit();
    }

    // Starts S' += x K.
    DEVICE void write_state(Fragment (&x)[CHUNK_BLOCKS])
    {
        const wgmma::Operand k(tiles().keys[0].k, sizeof(KeyPanels));
        wgmma::pin<64>(state.s);
        wgmma::pin(x);
        wgmma::begin();
#pragma unroll
        for (int j = 0; j < CHUNK_BLOCKS; j++)
            wgmma::multiply_add<T>(state.s, x[j], k.block_row(j));
        wgmma::commit();
    }

    // U, O and S, all transposed. Between starting a product and waiting for it stands work that
    // does not need it. Leaves the state as it was, and returns false, if the chunk needs care.
    template <class Chore>
    DEVICE bool solve_through(Chore chore)
    {
        const ChunkFactors &factors = notes().factors;
        float ks[8 * CHUNK_BLOCKS], u[8 * CHUNK_BLOCKS], o[8 * CHUNK_BLOCKS];
        Fragment plain[CHUNK_BLOCKS], written[CHUNK_BLOCKS];

        read_state(ks, o, 0);
        chore();
        wgmma::wait();

        read_state(ks, o, 1);
        notes().ready.wait(cursor.parity);
        const ChunkFactors::Summary summary = factors.summary;
        const PerToken::Row key_read = factors.key_read.row();
        if (summary.careful()) {
            wgmma::wait();
            return false;
        }
        if constexpr (!IS_HALF<T>) // fp16 can still overflow below, and need the old state
            state.scale(summary.decay);
        wgmma::wait();
        wgmma::pin<32>(ks);

#pragma unroll
        for (int j = 0; j < CHUNK_BLOCKS; j++)
            plain[j] = tiles().v[group].block(j, warp).load_transposed();
#pragma unroll
        for (int j = 0; j < CHUNK_BLOCKS; j++)
            plain[j] = residual<T>(plain[j], key_read.blocks[j], ks + 8 * j);
        multiply_by(u, plain, tiles().t, false);
        if constexpr (OUTPUTS) {
            wgmma::pin<32>(o);
            scale_columns(o, factors.query_read.row());
            wgmma::pin<32>(o);
        }
        const PerToken::Row write = factors.write.row();
        if constexpr (OUTPUTS)
            output.claim();
        wgmma::wait();
        wgmma::pin<32>(u);

        RangeWatch<T> range;
#pragma unroll
        for (int j = 0; j < CHUNK_BLOCKS; j++) {
            if constexpr (OUTPUTS)
                range.see(plain[j] = pack_floats<T>(u + 8 * j));
            range.see(written[j] = pack_scaled<T>(u + 8 * j, write.blocks[j]));
        }
        if constexpr (IS_HALF<T>) {
            if (barrier.any(range.overflowed()))
                return false;
            state.scale(factors.summary.decay);
        }

        if constexpr (OUTPUTS)
            multiply_by(o, plain, tiles().p, true);
        write_state(written);
        if constexpr (OUTPUTS) {
            wgmma::wait<1>();
            wgmma::pin<32>(o);
            store_outputs<T>(output.panel, warp, o, launch.call.options.scale);
        }
        wgmma::wait();
        wgmma::pin<64>(state.s);
        return true;
    }

    // The same without a delta term. There is room for all of the state as an operand, so its
    // update starts while it is still being read.
    template <class Chore>
    DEVICE bool add_through(Chore chore)
    {
        const ChunkFactors &factors = notes().factors;
        float o[8 * CHUNK_BLOCKS];
        Fragment s[KEY_BLOCKS], values[CHUNK_BLOCKS], written[CHUNK_BLOCKS];
        RangeWatch<T> range;

        if constexpr (OUTPUTS) {
#pragma unroll
            for (int c = 0; c < KEY_BLOCKS; c++)
                range.see(s[c] = state.operand(c));
            wgmma::pin(s);
            wgmma::begin();
#pragma unroll
            for (int c = 0; c < KEY_BLOCKS; c++)
                wgmma::multiply_transposed<T>(o, s[c], key_block(tiles().keys[0].q, c), c > 0);
            wgmma::commit();
        }
        chore();
#pragma unroll
        for (int j = 0; j < CHUNK_BLOCKS; j++)
            values[j] = tiles().v[0].block(j, warp).load_transposed();
        notes().ready.wait(cursor.parity);
        const ChunkFactors::Summary summary = factors.summary;
        const PerToken::Row write = factors.write.row();
#pragma unroll
        for (int j = 0; j < CHUNK_BLOCKS; j++)
            range.see(written[j] = pack_block<T>(
                          [&](int i) { return write.blocks[j][i] * element_of<T>(values[j], i); }));
        transition *= summary.decay;
        if (summary.careful() || (IS_HALF<T> && barrier.any(range.overflowed()))) {
            wgmma::wait();
            return false;
        }

        state.scale(summary.decay);
        write_state(written);
        if constexpr (OUTPUTS) {
            const PerToken::Row query_read = factors.query_read.row();
            wgmma::wait<1>();
            wgmma::pin<32>(o);
            scale_columns(o, query_read);
            wgmma::pin<32>(o);
            multiply_by(o, values, tiles().p, true);
            output.claim();
        }
        wgmma::wait();
        wgmma::pin<64>(state.s);
        if constexpr (OUTPUTS) {
            wgmma::pin<32>(o);
            finish.apply(o, values, tiles(), warp);
            store_outputs<T>(output.panel, warp, o, launch.call.options.scale);
        }
        return true;
    }

    // If the job is a link's, M's diagonal.
    DEVICE void store_transition() const
    {
        static_assert(DIM == wgmma::GROUP);
        const Workspace &workspace = launch.workspace;
        const int link = workspace.offsets.find(notes().job.to, launch.workers);
        if (link >= 0 && blockIdx.y == 0)
            workspace.transitions[link][threadIdx.x] = transition;
    }

    DEVICE void step_through(int rows)
    {
        if (OUTPUTS)
            output.claim();
        state.template step_through<HAS_DELTA>(tiles().keys, tiles().v[group], notes().factors,
                                               rows, warp, OUTPUTS, launch.call.options.scale,
                                               output.panel, [&](float o, int token, int column) {
                                                   return finish.apply(o, tiles(), token, column);
                                               });
        if (threadIdx.x == 0)
            count_careful_chunk(launch);
    }

    DEVICE void release()
    {
        notes().released.arrive_as_warp();
        cursor.next();
    }

    DEVICE Tiles &tiles() const
    {
        return shared.tiles[cursor.stage];
    }

    DEVICE Notes &notes() const
    {
        return shared.notes[cursor.stage];
    }

    const Launch &launch;
    Shared &shared;
    const int group;
    const int warp;
    const NamedBarrier barrier;
    const OutputPanel output;
    Cursor cursor;
    ChunkState<T, DIM> state;

    // Only without a delta term.
    OutputFinish<T> finish;
    float transition; // the decay across the job so far
};

} // namespace recurd::hopper

// The role of the Hopper kernel that holds the state, and takes it from chunk to chunk.
#pragma once

#include "kernels/cuda/chunk64/sm90/outputs.cuh"
#include "kernels/cuda/chunk64/state.cuh"
#include "kernels/cuda/context_parallel/jobs.cuh"

namespace recurd::hopper
{

template <class T, bool HAS_DELTA, bool OUTPUTS>
class AdvanceRole
{
    static_assert(OUTPUTS || !HAS_DELTA, "summary.cuh takes those chunks");

  public:
    DEVICE AdvanceRole(const Launch &launch, const Maps &maps, Shared &shared, Cursor cursor,
                       int group, int warp)
        : launch(launch), shared(shared), group(group),
          warp(warp), barrier{ADVANCE_BARRIERS + group, wgmma::GROUP},
          output(shared.o[group], maps.o, barrier, warp == 0), cursor(cursor)
    {
    }

    DEVICE void run()
    {
        for (;;) {
            notes().loaded.wait(cursor.parity);
            if (notes().holds == Holds::NO_MORE)
                return await_stored_panels();
            run_job();
        }
    }

  private:
    DEVICE int group_column() const
    {
        return slice_column<HAS_DELTA>() + group * SLICE;
    }

    DEVICE int first_column() const
    {
        return group_column() + warp * BLOCK;
    }

    DEVICE Extent extent() const
    {
        return {opaque(launch.call.shape.key_dim), opaque(launch.columns(notes().job))};
    }

    DEVICE void run_job()
    {
        // Every stage has a copy of its job, but a load from there is slow beside wgmma's.
        const Job &job = notes().job;
        const int first_token = uniform(job.first_token), tokens = uniform(job.tokens);
        const int head = uniform(job.head);
        if (HAS_DELTA && uniform(group_column() >= launch.columns(job)))
            return sit_out(tokens);
        const bool watched = OUTPUTS && __any_sync(ALL_LANES, job.warmup || leaves_states(job));
        load_state(job);
        if constexpr (!HAS_DELTA && OUTPUTS)
            finish = OutputFinish<T>(launch.call, job, first_column());
        transition = 1;

        int done = 0;
        for (;; done += CHUNK) {
            if (watched)
                show(notes().job, done / CHUNK);
            const auto send_previous = [&] {
                if (OUTPUTS && done > 0)
                    output.send(head, group_column(), {first_token + done - CHUNK, CHUNK});
            };
            const bool sound =
                HAS_DELTA ? solve_through(send_previous) : add_through(send_previous);
            if (__builtin_expect(!sound, false))
                take_carefully(min(CHUNK, tokens - done));
            if (done + CHUNK >= tokens)
                break;
            release();
            notes().loaded.wait(cursor.parity);
        }

        if (OUTPUTS)
            output.send(head, group_column(), {first_token + done, tokens - done});
        store_state(launch.destination(notes().job));
        if constexpr (!HAS_DELTA && !OUTPUTS)
            store_transition();
        report_end(launch, notes().job, state.size());
        release();
    }

    DEVICE void load_state(const Job &job)
    {
        const StateView from = launch.source(job);
        if (__builtin_expect(HAS_DELTA && state.is_square(from, extent()), true))
            state.load_square(from, first_column());
        else
            state.load(launch, job, extent(), first_column());

        // Otherwise ptxas gives the state other registers in each way of loading it.
        wgmma::pin<64>(state.s);
    }

    DEVICE void store_state(const StateView &to) const
    {
        if (__builtin_expect(HAS_DELTA && state.is_square(to, extent()), true))
            state.store_square(to, first_column());
        else if (to.data)
            state.store(to, extent(), first_column());
    }

    // For a group that has none of the job's columns.
    DEVICE void sit_out(int tokens)
    {
        for (int done = CHUNK; done < tokens; done += CHUNK) {
            release();
            notes().loaded.wait(cursor.parity);
        }
        release();
    }

    // Does what the job asks for before its chunk number `chunk`, if anything.
    DEVICE void show(const Job &job, int chunk) const
    {
        if (job.warmup && chunk == job.warmup_chunk)
            record_size(&job.warmup->size_before, state.size());
        if (__builtin_expect(job.chunk_states || chunk == job.checkpoint_chunk, false))
            leave_states(launch, job, chunk * CHUNK, [&](const StateView &to) {
                state.template store<false>(to, extent(), first_column());
            });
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
            wgmma::multiply_transposed<T>(qs, s[c], wgmma::Operand(keys.q).block_column(c), adds);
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
        add_product<T>(state.s, x, wgmma::Operand(tiles().keys[0].k, sizeof(KeyPanels)));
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
        wgmma::pin<32>(o);
        scale_columns(o, factors.query_read.row());
        wgmma::pin<32>(o);
        const PerToken::Row write = factors.write.row();
        output.claim();
        wgmma::wait();
        wgmma::pin<32>(u);

        RangeWatch<T> range;
#pragma unroll
        for (int j = 0; j < CHUNK_BLOCKS; j++) {
            range.see(plain[j] = pack_floats<T>(u + 8 * j));
            range.see(written[j] = pack_scaled<T>(u + 8 * j, write.blocks[j]));
        }
        if constexpr (IS_HALF<T>) {
            if (barrier.any(range.overflowed()))
                return false;
            state.scale(factors.summary.decay);
        }

        multiply_by(o, plain, tiles().p, true);
        write_state(written);
        wgmma::wait<1>();
        wgmma::pin<32>(o);
        store_outputs<T>(output.panel, warp, o, launch.call.options.scale);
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
            finish.template apply<CHUNK_BLOCKS>(o, values, tiles(), warp);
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
        if (link >= 0 && blockIdx.y == 0 && int(threadIdx.x) < launch.call.shape.key_dim)
            workspace.transitions[link][threadIdx.x] = transition;
    }

    DEVICE CarefulBlock<T, DIM, ChunkRows> careful_block(int block) const
    {
        Coefficients &place = Coefficients::in(shared.o[opaque(group)], block);
        return {{tiles().keys, notes().factors, block}, place.in_u, place.in_o, HAS_DELTA, OUTPUTS};
    }

    DEVICE void take_carefully(int rows)
    {
        output.claim();
        careful_block(opaque(warp)).find_coefficients();
        barrier.sync();
#pragma unroll 1
        for (int block = 0; block * BLOCK < rows; block++) {
            const Fragment v =
                tiles().v[opaque(group)].block(block, opaque(warp)).load_transposed();
            float o[8];
            wgmma::pin<64>(state.s);
            careful_block(block).advance(state, v, o);
            wgmma::pin<64>(state.s);
            if constexpr (OUTPUTS) {
#pragma unroll
                for (float &x : o)
                    x *= launch.call.options.scale;
                finish.template apply<1>(o, &v, tiles(), warp, block);
                barrier.sync();
                shared.o[opaque(group)]
                    .block(block, opaque(warp))
                    .store_transposed(pack_floats<T>(o));
            }
        }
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
    FragmentState<T, DIM> state;

    // Only without a delta term.
    OutputFinish<T> finish;
    float transition; // the decay across the job so far
};

} // namespace recurd::hopper

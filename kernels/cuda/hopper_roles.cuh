// The chunked kernel for Hopper, for K = V = 128: one block per multiprocessor, in which the steps
// of chunk.cuh form a pipeline. Chunks move through three stages of shared memory, from role to
// role:
//
//   role      warps   waits for   does                                      signals
//   load      1       released    walks the jobs; TMA; sums the gates       loaded
//   weigh     4       loaded      K K' and Q K'; the factors; P             weighed
//   invert    3       weighed     T, and the verdict                        ready
//   advance   2 x 4   ready       U, O and S, for 64 value columns each     released
//
// Only the last role depends on the chunk before, and its two groups fill each other's gaps on the
// tensor cores. The others run ahead, into the next job too.
#pragma once

#include "kernels/cuda/chunk_inverse.cuh"
#include "kernels/cuda/chunk_state.cuh"
#include "kernels/cuda/chunk_weights.cuh"
#include "kernels/cuda/hopper_copies.cuh"
#include "kernels/cuda/hopper_wgmma.cuh"
#include "kernels/cuda/jobs.cuh"

namespace recurd::hopper
{

constexpr int DIM = 128;
constexpr int PANELS = DIM / Panel::SIDE;
constexpr int KEY_BLOCKS = DIM / BLOCK;
constexpr int STAGES = 3;
constexpr int THREADS = 4 * wgmma::GROUP;

enum BarrierNumber {
    WEIGH_BARRIER = 1,
    INVERT_BARRIER,
    ADVANCE_BARRIERS, // one for each group
};

struct Maps {
    CUtensorMap q, k, v, o;
};

struct Tiles {
    KeyPanels keys[PANELS];
    Panel v[PANELS];
    Panel t;
    Panel p;
};

struct Notes {
    ChunkFactors factors;
    Job job;
    bool finished; // there are no more chunks
    AsyncBarrier loaded, weighed, ready, released;
};

struct Shared {
    Tiles tiles[STAGES];
    Panel o[PANELS];
    InverseScratch scratch;
    Notes notes[STAGES];
};

// A role's place in the ring of stages.
struct Cursor {
    int stage = 0;
    uint32_t parity = 0;

    DEVICE void next()
    {
        parity ^= stage == STAGES - 1;
        stage = stage == STAGES - 1 ? 0 : stage + 1;
    }
};

DEVICE wgmma::Operand key_block(const Panel &first, int block)
{
    return wgmma::Operand(first)
        .moved(block / Panel::BLOCKS * sizeof(KeyPanels))
        .block_column(block % Panel::BLOCKS);
}

template <bool OUTPUTS>
DEVICE void load_role(const Launch &launch, const Maps &maps, Shared &shared)
{
    Cursor cursor{0, 1}; // the first round of stages is free
    JobQueue queue(launch);
    for (Job job; queue.next(job);) {
        const GateReader reader(launch.call, job.head);
        const int key_column = uniform(launch.key_head(job.head)) * DIM;
        const int value_column = uniform(job.head) * DIM;
        const bool blank = uniform(job.kind == Job::BLANK),
                   has_values = uniform(job.kind == Job::STATE);
        if (job.from && lane_index() == 0)
            prefetch_bytes(job.from, DIM * DIM * sizeof(float));

        int token = uniform(job.first_token), left = uniform(job.tokens);
        ChunkGates next_gates(reader, token, blank ? 0 : left);
        do {
            Tiles &tiles = shared.tiles[cursor.stage];
            Notes &notes = shared.notes[cursor.stage];
            const int rows = blank ? 0 : min(CHUNK, left);
            notes.released.wait(cursor.parity);
            if (elected()) {
                notes.loaded.expect_bytes((2 + OUTPUTS) * PANELS * sizeof(Panel));
#pragma unroll
                for (int i = 0; i < PANELS; i++) {
                    const int offset = i * Panel::SIDE;
                    load_panel(tiles.keys[i].k, maps.k, key_column + offset, {token, rows},
                               notes.loaded);
                    if (OUTPUTS)
                        load_panel(tiles.keys[i].q, maps.q, key_column + offset, {token, rows},
                                   notes.loaded);
                    load_panel(tiles.v[i], maps.v, value_column + offset,
                               {token, has_values ? rows : 0}, notes.loaded);
                }
                notes.job = job;
                notes.finished = false;
            }
            next_gates.sum_into(notes.factors, reader);
            notes.loaded.arrive_as_warp();
            token += CHUNK;
            left -= CHUNK;
            next_gates = ChunkGates(reader, token, blank ? 0 : left);
            cursor.next();
        } while (left > 0);
    }
    Notes &notes = shared.notes[cursor.stage];
    notes.released.wait(cursor.parity);
    if (lane_index() == 0)
        notes.finished = true;
    notes.loaded.arrive_as_warp();
}

template <class T, bool OUTPUTS>
DEVICE void weigh_role(const Launch &launch, Shared &shared, int warp)
{
    const op_options &options = launch.call.options;
    for (Cursor cursor;; cursor.next()) {
        Tiles &tiles = shared.tiles[cursor.stage];
        Notes &notes = shared.notes[cursor.stage];
        notes.loaded.wait(cursor.parity);
        if (notes.finished)
            return notes.weighed.arrive_as_warp();

        const float query_norm =
            OUTPUTS && options.qk_l2norm ? query_norms<T>(tiles.keys, warp) : 1;
        const Panel &k = tiles.keys[0].k, &q = tiles.keys[0].q;
        float kk[8 * CHUNK_BLOCKS], qk[8 * CHUNK_BLOCKS];
        wgmma::begin();
#pragma unroll
        for (int c = 0; c < KEY_BLOCKS; c++)
            wgmma::multiply_transposed<T>(kk, key_block(k, c), key_block(k, c), c > 0);
        wgmma::commit();
        if constexpr (OUTPUTS) {
#pragma unroll
            for (int c = 0; c < KEY_BLOCKS; c++)
                wgmma::multiply_transposed<T>(qk, key_block(q, c), key_block(k, c), c > 0);
            wgmma::commit();
        }
        wgmma::wait<OUTPUTS>();
        wgmma::pin<32>(kk);
        scale_tokens<T>(notes.factors, options, warp, kk, query_norm,
                        OUTPUTS ? nullptr : notes.job.warmup);
        NamedBarrier{WEIGH_BARRIER, wgmma::GROUP}.sync();
        if constexpr (OUTPUTS) {
            wgmma::wait();
            wgmma::pin<32>(qk);
        }
        store_weighted<T>(notes.factors, warp, kk, qk, OUTPUTS, tiles.t, tiles.p);
        fence_for_async_reads();
        notes.weighed.arrive_as_warp();
    }
}

template <class T>
DEVICE void invert_role(Shared &shared, int block_row)
{
    for (Cursor cursor;; cursor.next()) {
        Notes &notes = shared.notes[cursor.stage];
        notes.weighed.wait(cursor.parity);
        if (notes.finished)
            return;
        invert_chunk<T>(shared.tiles[cursor.stage].t, shared.scratch, notes.factors, block_row,
                        INVERT_BARRIER);
        fence_for_async_reads();
        notes.ready.arrive_as_warp();
    }
}

// A group's outputs leave through one panel. Each step has a barrier, so the steps are apart, to be
// taken while the tensor cores are busy.
class OutputPanel
{
  public:
    DEVICE OutputPanel(Panel &panel, const CUtensorMap &map, NamedBarrier barrier, bool leads)
        : panel(panel), map(map), barrier(barrier), leads(leads)
    {
    }

    // After this it may be written.
    DEVICE void claim() const
    {
        if (leads)
            await_stored_panels();
        barrier.sync();
    }

    DEVICE void send(int column, TokenSpan span) const
    {
        fence_for_async_reads();
        barrier.sync();
        if (leads && elected())
            store_panel(panel, map, column, span);
    }

    Panel &panel;

  private:
    const CUtensorMap &map;
    const NamedBarrier barrier;
    const bool leads; // this warp
};

template <class T, bool OUTPUTS>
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
        constexpr Extent EXTENT{DIM, DIM};
        const int first_column = group * SLICE + warp * BLOCK;
        __builtin_assume(first_column >= 0 && first_column <= DIM - BLOCK);

        // Every stage has a copy of its job, but a load from there is slow beside wgmma's.
        const Job &job = notes().job;
        const int first_token = uniform(job.first_token), tokens = uniform(job.tokens);
        const int output_column = uniform(job.head) * DIM + group * SLICE;
        const bool watched = OUTPUTS && uniform(job.warmup || job.chunk_states);
        state.load(job, EXTENT, first_column);

        int done = 0;
        for (;; done += CHUNK) {
            if (watched)
                state.show(launch, notes().job, done / CHUNK, EXTENT, first_column);
            const auto send_previous = [&] {
                if (OUTPUTS && done > 0)
                    output.send(output_column, {first_token + done - CHUNK, CHUNK});
            };
            if (__builtin_expect(!multiply_through(send_previous), false))
                step_through(min(CHUNK, tokens - done));
            if (done + CHUNK >= tokens)
                break;
            release();
            notes().loaded.wait(cursor.parity);
        }

        if (OUTPUTS)
            output.send(output_column, {first_token + done, tokens - done});
        if (float *to = notes().job.to)
            state.store(to, EXTENT, first_column);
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
    DEVICE bool multiply_through(Chore chore)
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

    DEVICE void step_through(int rows)
    {
        if (OUTPUTS)
            output.claim();
        state.step_through(tiles().keys, tiles().v[group], notes().factors, rows, warp, OUTPUTS,
                           launch.call.options.scale, output.panel);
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
};

template <class T, bool OUTPUTS>
DEVICE void run_roles(const Launch &launch, const Maps &maps, Shared &shared)
{
    if (threadIdx.x < STAGES) {
        Notes &notes = shared.notes[threadIdx.x];
        notes.loaded.init(1);
        notes.weighed.init(4);
        notes.ready.init(INVERTING_WARPS);
        notes.released.init(4 * PANELS);
    }
    if (threadIdx.x == WARP)
        for (const CUtensorMap *map : {&maps.k, &maps.q, &maps.v, &maps.o})
            prefetch_map(*map);
    for (Tiles &tiles : shared.tiles) {
        tiles.t.clear(threadIdx.x, THREADS);
        tiles.p.clear(threadIdx.x, THREADS);
    }
    fence_for_async_reads();
    __syncthreads();
    await_earlier_kernels();

    // The four groups share 512 registers a thread.
    const int group = warp_index() / 4, warp = warp_index() % 4;
    if (group < PANELS) {
        wgmma::take_registers<176>();
        AdvanceRole<T, OUTPUTS>(launch, maps, shared, group, warp).run();
    } else if (group == PANELS) {
        wgmma::give_up_registers<96>();
        weigh_role<T, OUTPUTS>(launch, shared, warp);
    } else {
        wgmma::give_up_registers<64>();
        if (warp == 3) // it shares a scheduler with the warp that has the most to weigh
            load_role<OUTPUTS>(launch, maps, shared);
        else
            invert_role<T>(shared, warp + 1);
    }
}

} // namespace recurd::hopper

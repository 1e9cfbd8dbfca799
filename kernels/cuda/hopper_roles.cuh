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
    TokenSpan span;
    int chunk; // within the job, or END after the last job
    bool last;
    AsyncBarrier loaded, weighed, ready, released;

    static constexpr int END = -1;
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
        const int key_column = launch.key_head(job.head) * DIM, chunks = chunks_in(job.tokens);
        const auto span_of = [&](int chunk, bool present) {
            return TokenSpan{job.first_token + chunk * CHUNK,
                             present ? min(CHUNK, job.tokens - chunk * CHUNK) : 0};
        };
        if (job.from && lane_index() == 0)
            prefetch_bytes(job.from, DIM * DIM * sizeof(float));

        for (int chunk = 0; chunk < chunks; chunk++, cursor.next()) {
            Tiles &tiles = shared.tiles[cursor.stage];
            Notes &notes = shared.notes[cursor.stage];
            const TokenSpan keys = span_of(chunk, job.kind != Job::BLANK);
            const TokenSpan values = span_of(chunk, job.kind == Job::STATE);
            const ChunkGates gates(reader, keys.first, keys.rows);
            notes.released.wait(cursor.parity);
            if (lane_index() == 0) {
                notes.loaded.expect_bytes((2 + OUTPUTS) * PANELS * sizeof(Panel));
#pragma unroll
                for (int i = 0; i < PANELS; i++) {
                    const int offset = i * Panel::SIDE;
                    load_panel(tiles.keys[i].k, maps.k, key_column + offset, keys, notes.loaded);
                    if (OUTPUTS)
                        load_panel(tiles.keys[i].q, maps.q, key_column + offset, keys,
                                   notes.loaded);
                    load_panel(tiles.v[i], maps.v, job.head * DIM + offset, values, notes.loaded);
                }
                notes.job = job;
                notes.span = span_of(chunk, true);
                notes.chunk = chunk;
                notes.last = chunk + 1 == chunks;
            }
            gates.sum_into(notes.factors);
            notes.loaded.arrive_as_warp();

            if (lane_index() == 0 && chunk + 1 < chunks) {
                const TokenSpan ahead = span_of(chunk + 1, true);
#pragma unroll
                for (int offset = 0; offset < DIM; offset += Panel::SIDE) {
                    prefetch_panel(maps.k, key_column + offset, ahead);
                    if (OUTPUTS)
                        prefetch_panel(maps.q, key_column + offset, ahead);
                    if (job.kind == Job::STATE)
                        prefetch_panel(maps.v, job.head * DIM + offset, ahead);
                }
            }
        }
    }
    Notes &notes = shared.notes[cursor.stage];
    notes.released.wait(cursor.parity);
    if (lane_index() == 0)
        notes.chunk = Notes::END;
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
        if (notes.chunk == Notes::END)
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
        scale_tokens(notes.factors, options, warp, kk, query_norm,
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
        if (notes.chunk == Notes::END)
            return;
        invert_chunk<T>(shared.tiles[cursor.stage].t, shared.scratch, notes.factors, block_row,
                        INVERT_BARRIER);
        fence_for_async_reads();
        notes.ready.arrive_as_warp();
    }
}

template <class T, bool OUTPUTS>
class AdvanceRole
{
  public:
    DEVICE AdvanceRole(const Launch &launch, const Maps &maps, Shared &shared, int group, int warp)
        : launch(launch), maps(maps), shared(shared), group(group), warp(warp)
    {
    }

    DEVICE void run()
    {
        constexpr Extent EXTENT{DIM, DIM};
        const int first_column = group * SLICE + warp * BLOCK;
        __builtin_assume(first_column >= 0 && first_column <= DIM - BLOCK);
        for (Cursor cursor;; cursor.next()) {
            Tiles &tiles = shared.tiles[cursor.stage];
            Notes &notes = shared.notes[cursor.stage];
            notes.loaded.wait(cursor.parity);
            if (notes.chunk == Notes::END)
                return await_stored_panels();
            if (notes.chunk == 0)
                state.load(notes.job, EXTENT, first_column);
            if (OUTPUTS && notes.job.warmup && notes.chunk == notes.job.warmup_chunk)
                record_size(&notes.job.warmup->size_before, state.size());

            if (!multiply_through(tiles, notes, cursor.parity))
                step_through(tiles, notes);

            if (notes.last) {
                if (notes.job.to)
                    state.store(notes.job.to, EXTENT, first_column);
                report_end(launch, notes.job, state.size());
            }
            notes.released.arrive_as_warp();
        }
    }

  private:
    DEVICE void read_state(float *ks, float *qs, Tiles &tiles, int panel)
    {
        Fragment s[Panel::BLOCKS];
#pragma unroll
        for (int c = 0; c < Panel::BLOCKS; c++)
            s[c] = state.operand(panel * Panel::BLOCKS + c);
        wgmma::pin(s);
        wgmma::begin();
#pragma unroll
        for (int c = 0; c < Panel::BLOCKS; c++) {
            const KeyPanels &keys = tiles.keys[panel];
            const bool adds = panel + c > 0;
            wgmma::multiply_transposed<T>(ks, s[c], wgmma::Operand(keys.k).block_column(c), adds);
            if constexpr (OUTPUTS)
                wgmma::multiply_transposed<T>(qs, s[c], wgmma::Operand(keys.q).block_column(c),
                                              adds);
        }
        wgmma::commit();
    }

    // Leaves the state as it was, and returns false, if the chunk needs care.
    DEVICE bool multiply_through(Tiles &tiles, Notes &notes, uint32_t parity)
    {
        ChunkFactors &factors = notes.factors;

        // (K S)' and (Q S)', in one pass over the state. There are registers for half of it as an
        // operand.
        float ks[8 * CHUNK_BLOCKS], o[8 * CHUNK_BLOCKS];
        read_state(ks, o, tiles, 0);
        notes.ready.wait(parity);
        const bool careful = factors.careful;
        wgmma::wait();
        if (careful)
            return false;
        read_state(ks, o, tiles, 1);
        wgmma::wait();
        wgmma::pin<32>(ks);
        if constexpr (OUTPUTS)
            wgmma::pin<32>(o);

        // U' = (V - diag(e^G) K S)' T'.
        Fragment plain[CHUNK_BLOCKS], written[CHUNK_BLOCKS];
        float u[8 * CHUNK_BLOCKS];
#pragma unroll
        for (int j = 0; j < CHUNK_BLOCKS; j++)
            plain[j] = residual<T>(tiles.v[group], factors, warp, j, ks);
        wgmma::pin(plain);
        wgmma::begin();
#pragma unroll
        for (int j = 0; j < CHUNK_BLOCKS; j++)
            wgmma::multiply_transposed<T>(u, plain[j], wgmma::Operand(tiles.t).block_column(j),
                                          j > 0);
        wgmma::commit();
        if constexpr (OUTPUTS) {
            scale_columns(o, factors.read);
            wgmma::pin<32>(o);
            claim_output_panel();
        }
        wgmma::wait();
        wgmma::pin<32>(u);

        RangeWatch<T> range;
#pragma unroll
        for (int j = 0; j < CHUNK_BLOCKS; j++) {
            if constexpr (OUTPUTS)
                range.see(plain[j] = pack_floats<T>(u + 8 * j));
            range.see(written[j] = pack_scaled<T>(u, factors.write, j));
        }
        if (IS_HALF<T> && barrier().any(range.overflowed()))
            return false;

        // O' += U' P', and then S' = e^(G_63) S' + U' diag(W_63j) K while the outputs leave.
        if constexpr (OUTPUTS) {
            wgmma::pin(plain);
            wgmma::begin();
#pragma unroll
            for (int j = 0; j < CHUNK_BLOCKS; j++)
                wgmma::multiply_transposed<T>(o, plain[j], wgmma::Operand(tiles.p).block_column(j),
                                              true);
            wgmma::commit();
        }
        state.scale(factors.decay);
        wgmma::pin<64>(state.s);
        wgmma::pin(written);
        wgmma::begin();
        const wgmma::Operand k(tiles.keys[0].k, sizeof(KeyPanels));
#pragma unroll
        for (int j = 0; j < CHUNK_BLOCKS; j++)
            wgmma::multiply_add<T>(state.s, written[j], k.block_row(j));
        wgmma::commit();
        if constexpr (OUTPUTS) {
            wgmma::wait<1>();
            wgmma::pin<32>(o);
#pragma unroll
            for (int j = 0; j < CHUNK_BLOCKS; j++)
                shared.o[group].store_transposed(j, warp, pack_scaled<T>(o, factors.output, j));
            send_output_panel(notes);
        }
        wgmma::wait();
        wgmma::pin<64>(state.s);
        return true;
    }

    DEVICE void step_through(Tiles &tiles, Notes &notes)
    {
        if (OUTPUTS)
            claim_output_panel();
        state.step_through(tiles.keys, tiles.v[group], notes.factors, notes.span.rows, warp,
                           OUTPUTS, shared.o[group]);
        if (OUTPUTS)
            send_output_panel(notes);
        if (group == 0 && leads())
            count_careful_chunk(launch);
    }

    DEVICE void claim_output_panel() const
    {
        if (leads())
            await_stored_panels();
        barrier().sync();
    }

    DEVICE void send_output_panel(const Notes &notes) const
    {
        fence_for_async_reads();
        barrier().sync();
        if (leads())
            store_panel(shared.o[group], maps.o, notes.job.head * DIM + group * SLICE, notes.span);
    }

    DEVICE bool leads() const
    {
        return threadIdx.x % wgmma::GROUP == 0;
    }

    DEVICE NamedBarrier barrier() const
    {
        return {ADVANCE_BARRIERS + group, wgmma::GROUP};
    }

    const Launch &launch;
    const Maps &maps;
    Shared &shared;
    const int group;
    const int warp;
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

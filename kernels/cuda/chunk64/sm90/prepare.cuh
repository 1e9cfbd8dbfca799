// The roles of the Hopper kernel that run ahead of the state: load, weigh and invert.
#pragma once

#include "kernels/cuda/chunk64/sm90/pipeline.cuh"
#include "kernels/cuda/chunk64/weights.cuh"
#include "kernels/cuda/context_parallel/jobs.cuh"

namespace recurd::hopper
{

template <bool OUTPUTS>
DEVICE void load_role(const Launch &launch, const Maps &maps, Shared &shared)
{
    Cursor cursor{0, 1}; // the first round of stages is free
    JobQueue queue(launch);
    for (Job job; queue.next(job);) {
        if (uniform(slice_column<true>() >= launch.columns(job)))
            continue;
        const GateReader reader(launch.call, job.head);
        const Heads heads(launch, job);
        const bool blank = uniform(job.kind == Job::BLANK),
                   has_values = uniform(job.kind == Job::STATE);
        prefetch_state(launch, job);

        int token = uniform(job.first_token), left = uniform(job.tokens);
        ChunkGates next_gates(reader, token, blank ? 0 : left);
        do {
            Tiles &tiles = shared.tiles[cursor.stage];
            Notes &notes = shared.notes[cursor.stage];
            const int rows = blank ? 0 : min(CHUNK, left);
            const SummedGates gates = next_gates.summed(reader);
            next_gates = ChunkGates(reader, token + CHUNK, blank ? 0 : left - CHUNK);
            notes.released.wait(cursor.parity);
            if (elected()) {
                load_chunk<true, OUTPUTS>(launch, maps, tiles, notes.loaded, heads, {token, rows},
                                          has_values);
                notes.job = job;
                notes.finished = false;
            }
            gates.store(notes.factors);
            notes.loaded.arrive_as_warp();
            token += CHUNK;
            left -= CHUNK;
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
        float kk[8 * CHUNK_BLOCKS], qk[8 * CHUNK_BLOCKS];
        wgmma::begin();
        multiply_keys<T>(kk, tiles.keys[0].k, tiles);
        if constexpr (OUTPUTS)
            multiply_keys<T>(qk, tiles.keys[0].q, tiles);
        wgmma::wait<OUTPUTS>();
        wgmma::pin<32>(kk);
        scale_tokens<T>(notes.factors, options, warp, kk, query_norm,
                        OUTPUTS ? nullptr : notes.job.warmup);
        NamedBarrier{WEIGH_BARRIER, wgmma::GROUP}.sync();
        if constexpr (OUTPUTS) {
            wgmma::wait();
            wgmma::pin<32>(qk);
        }
        store_weighted<T, true>(notes.factors, warp, kk, qk, OUTPUTS, tiles.t, tiles.p);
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

} // namespace recurd::hopper

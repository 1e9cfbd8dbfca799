// The Hopper kernel's roles for simple GLA and Mamba2, which have no delta term and so no inverse.
// A block takes a slice of 64 value columns, and Mamba2's z comes in the second panel of values.
//
//   role      warps   waits for             does                    signals
//   announce  1       scaled; released      walks the jobs; TMA     announced; loaded
//   scale     3       announced; released   the gates and factors   scaled
//   weigh     4       loaded; scaled        Q K' and P              ready
//   advance   4       ready                 O and S                 released
//
// Reading a chunk's gates takes longer than advancing it. So each stage has a warp for that, which
// starts while the stage still holds an earlier chunk.
#pragma once

#include "kernels/cuda/chunk64/sm90/pipeline.cuh"
#include "kernels/cuda/chunk64/weights.cuh"
#include "kernels/cuda/context_parallel/jobs.cuh"

namespace recurd::hopper::additive
{

template <bool OUTPUTS>
DEVICE void announce_role(const Launch &launch, const Maps &maps, Shared &shared)
{
    Cursor cursor{0, 1}; // the first round of stages is free
    const auto announce = [&](Announcement announcement, auto fill) {
        Notes &notes = shared.notes[cursor.stage];
        notes.scaled.wait(cursor.parity);
        if (lane_index() == 0)
            notes.announcement = announcement;
        notes.announced.arrive_as_warp();
        notes.released.wait(cursor.parity);
        if (elected())
            fill(notes);
        notes.loaded.arrive_as_warp();
        cursor.next();
    };
    JobQueue queue(launch);
    for (Job job; queue.next(job);) {
        const Heads heads(launch, job);
        const bool blank = uniform(job.kind == Job::BLANK);
        prefetch_state(launch, job);
        int token = uniform(job.first_token), left = uniform(job.tokens);
        do {
            const TokenSpan span{token, blank ? 0 : min(CHUNK, left)};
            announce({span, job.head}, [&](Notes &notes) {
                load_chunk<false>(launch, maps, shared.tiles[cursor.stage], notes.loaded, heads,
                                  span, OUTPUTS);
                notes.job = job;
                notes.holds = Holds::CHUNK;
            });
            token += CHUNK;
            left -= CHUNK;
        } while (left > 0);
    }
    for (int stage = 0; stage < STAGES; stage++)
        announce({{}, Announcement::NO_MORE}, [](Notes &notes) { notes.holds = Holds::NO_MORE; });
}

// Two tokens to a lane.
template <class T>
DEVICE void scale_role(const Launch &launch, Notes &notes)
{
    const int first = 2 * lane_index();
    for (uint32_t parity = 0;; parity ^= 1) {
        notes.announced.wait(parity);
        const auto [span, head] = notes.announcement;
        if (head == Announcement::NO_MORE)
            return;
        const Row early(span.first, first, 1), late(span.first, first + 1, 1);
        const bool has_early = first < span.rows, has_late = first + 1 < span.rows;
        RowGates<Form::PER_HEAD> reader(launch.call, head);
        reader.fetch_parameters();
        const auto raw_early = reader.fetch(early, has_early),
                   raw_late = reader.fetch(late, has_late);
        const Gate gates[] = {reader.convert(raw_early, early), reader.convert(raw_late, late)};
        const SummedGates summed =
            SummedGates::of(has_early ? gates[0] : Gate{}, has_late ? gates[1] : Gate{});
        notes.released.wait(parity ^ 1);
        summed.store(notes.factors);
        __syncwarp();

        // The weights take the logarithm of Mamba2's step, which dt_min can allow to be negative.
        bool negative = false;
#pragma unroll
        for (const int token : {first, first + 1})
            negative |= scale_token<T>(notes.factors, launch.call.options, token, 1, 1) < 0;
        notes.factors.summary.demand_care_if(negative);
        notes.scaled.arrive_as_warp();
    }
}

template <class T, bool OUTPUTS>
DEVICE void weigh_role(Shared &shared, int warp)
{
    for (Cursor cursor;; cursor.next()) {
        Tiles &tiles = shared.tiles[cursor.stage];
        Notes &notes = shared.notes[cursor.stage];
        notes.loaded.wait(cursor.parity);
        if (notes.holds == Holds::NO_MORE)
            return;
        float qk[8 * CHUNK_BLOCKS];
        if constexpr (OUTPUTS) {
            wgmma::begin();
            multiply_keys<T>(qk, tiles.keys[0].q, tiles);
        }
        notes.scaled.wait(cursor.parity);
        if constexpr (OUTPUTS) {
            wgmma::wait();
            wgmma::pin<32>(qk);
            store_weighted_queries<T>(tiles.p, notes.factors, warp, qk);
            fence_for_async_reads();
        }
        notes.ready.arrive_as_warp();
    }
}

} // namespace recurd::hopper::additive

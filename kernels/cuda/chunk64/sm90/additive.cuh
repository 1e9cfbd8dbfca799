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

// One thread calls this.
template <bool OUTPUTS>
DEVICE void load_chunk(const Launch &launch, const Maps &maps, Tiles &tiles, AsyncBarrier &loaded,
                       Heads heads, TokenSpan span)
{
    const bool has_z = OUTPUTS && launch.call.inputs[OP_Z].data;
    load_keys(maps, tiles, loaded, heads.key, span, OUTPUTS);
    loaded.expect_bytes((1 + has_z) * sizeof(Panel));
    load_panel(tiles.v[0], maps.v, heads.value, slice_column<false>(), span, loaded);
    if (has_z)
        load_panel(tiles.z(), maps.z, heads.value, slice_column<false>(), span, loaded);
}

template <bool OUTPUTS>
DEVICE void announce_role(const Launch &launch, const Maps &maps, Shared &shared)
{
    Cursor cursor(shared, true);
    const auto announce = [&](Announcement announcement, auto fill) {
        Notes &notes = cursor.notes();
        cursor.await(&Notes::scaled);
        if (lane_index() == 0)
            notes.announcement = announcement;
        notes.announced.arrive_as_warp();
        cursor.await(&Notes::released);
        if (elected())
            fill(notes);
        cursor.leave(&Notes::loaded);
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
                load_chunk<OUTPUTS>(launch, maps, cursor.tiles(), notes.loaded, heads, span);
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

#pragma unroll
        for (const int token : {first, first + 1})
            scale_token<T>(notes.factors, launch.call.options, token, 1, 1);

        // The weights take the logarithm of Mamba2's step, which dt_min can allow to be negative.
        notes.factors.summary.demand_care_if(summed.beta.x < 0 || summed.beta.y < 0);
        notes.scaled.arrive_as_warp();
    }
}

template <class T, bool OUTPUTS>
DEVICE void weigh_role(Shared &shared, int warp)
{
    const OwnRows own(shared.tiles[0].p, warp);
    for (Cursor cursor(shared); cursor.await_stage() != Holds::NO_MORE;
         cursor.leave(&Notes::ready)) {
        Tiles &tiles = cursor.tiles();
        ChunkFactors &factors = cursor.notes().factors;
        float qk[8 * CHUNK_BLOCKS];
        if constexpr (OUTPUTS) {
            wgmma::begin();
            multiply_keys<T>(qk, tiles.keys[0].q, tiles.keys[0].k);
        }
        cursor.await(&Notes::scaled);
        if constexpr (OUTPUTS) {
            const Weights weights(factors, own);
            float w[8 * CHUNK_BLOCKS];
            weights.find(w);
            weights.scale_for_queries(w);
            wgmma::wait();
            wgmma::pin<32>(qk);
            const bool overflowed = weights.store_queries<T>(own.first_block(tiles.p), w, qk);
            if constexpr (IS_HALF<T>)
                factors.summary.demand_care_if(overflowed);
            fence_for_async_reads();
        }
    }
}

} // namespace recurd::hopper::additive

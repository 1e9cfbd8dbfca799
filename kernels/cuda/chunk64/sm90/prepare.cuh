// The roles of the Hopper kernel that run ahead of the state: load, weigh and invert.
#pragma once

#include "kernels/cuda/chunk64/sm90/pipeline.cuh"
#include "kernels/cuda/chunk64/sm90/progress.cuh"
#include "kernels/cuda/chunk64/weights.cuh"
#include "kernels/cuda/context_parallel/jobs.cuh"

namespace recurd::hopper
{

// The jobs of a block: first those that find start states, for as long as the table has any left,
// and then its share.
class BlockJobs
{
  public:
    DEVICE explicit BlockJobs(const Launch &launch)
        : launch(launch), summarises(finds_starts_now(launch)), ticket(take_ticket()), share(launch)
    {
    }

    DEVICE bool next(Job &job)
    {
        if (summarises) {
            const JobTable &table = *launch.workspace.table;
            const int index = uniform(ticket < 0 ? take_ticket() : ticket);
            ticket = -1;
            summarises = index < table.summaries + table.warmups;
            if (summarises) {
                job = table.jobs[index];
                return true;
            }
        }
        return share.next(job);
    }

    const Launch &launch;
    bool summarises; // the last job was one from the table

  private:
    // Lane 0 gets the number. Who takes which job depends on timing, but no result does.
    DEVICE int take_ticket() const
    {
        return summarises && lane_index() == 0 ? atomicAdd(&progress(launch).jobs_taken, 1) : 0;
    }

    int ticket; // the first, which is on its way while the share is worked out
    JobQueue share;
};

DEVICE void load_role(const Launch &launch, const Maps &maps, Shared &shared)
{
    Cursor cursor{0, 1}; // the first round of stages is free
    BlockJobs jobs(launch);
    for (Job job; jobs.next(job);) {
        const GateReader reader(launch.call, job.head);
        const Heads heads(launch, job);
        const bool blank = uniform(job.kind == Job::BLANK), backward = uniform(jobs.summarises);
        if (!job.from_workspace)
            prefetch_state(launch, job);

        const int step = backward ? -CHUNK : CHUNK;
        int left = uniform(job.tokens);
        int token = uniform(job.first_token) + (backward ? left - CHUNK : 0);
        ChunkGates next_gates(reader, token, blank ? 0 : left);
        do {
            Tiles &tiles = shared.tiles[cursor.stage];
            Notes &notes = shared.notes[cursor.stage];
            const TokenSpan span{token, blank ? 0 : min(CHUNK, left)};
            const SummedGates gates = next_gates.summed(reader);
            next_gates = ChunkGates(reader, token + step, blank ? 0 : left - CHUNK);
            notes.released.wait(cursor.parity);
            if (elected()) {
                load_chunk<true>(launch, maps, tiles, notes.loaded, heads, span, !backward);
                notes.job = job;
                notes.holds = backward ? Holds::SUMMARY : Holds::CHUNK;
            }
            gates.store(notes.factors);
            notes.loaded.arrive_as_warp();
            token += step;
            left -= CHUNK;
            cursor.next();
        } while (left > 0);
    }
    Notes &notes = shared.notes[cursor.stage];
    notes.released.wait(cursor.parity);
    if (lane_index() == 0)
        notes.holds = Holds::NO_MORE;
    notes.loaded.arrive_as_warp();
}

// Takes the chunks from the cursor on that have outputs, or those that have none.
template <class T, bool OUTPUTS>
DEVICE void weigh_role(const Launch &launch, Shared &shared, Cursor &cursor, int warp)
{
    const op_options &options = launch.call.options;
    for (; await_chunk(shared, cursor) == (OUTPUTS ? Holds::CHUNK : Holds::SUMMARY);
         cursor.next()) {
        Tiles &tiles = shared.tiles[cursor.stage];
        Notes &notes = shared.notes[cursor.stage];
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

        // The inverse is further from done than P, so it goes first.
        store_weighted_keys(tiles.t, notes.factors, warp, kk);
        notes.weighed.arrive_as_warp();
        if constexpr (OUTPUTS) {
            wgmma::wait();
            wgmma::pin<32>(qk);
            store_weighted_queries<T>(tiles.p, notes.factors, warp, qk);
            fence_for_async_reads();
        }
        notes.ready.arrive_as_warp();
    }
    if (OUTPUTS)
        shared.notes[cursor.stage].weighed.arrive_as_warp();
}

template <class T>
DEVICE void invert_role(Shared &shared, int block_row)
{
    for (Cursor cursor;; cursor.next()) {
        Notes &notes = shared.notes[cursor.stage];
        notes.weighed.wait(cursor.parity);
        if (notes.holds == Holds::NO_MORE)
            return;
        invert_chunk<T>(shared.tiles[cursor.stage].t, shared.scratch[cursor.stage], notes.factors,
                        block_row, INVERT_BARRIER);
        fence_for_async_reads();
        notes.ready.arrive_as_warp();
    }
}

} // namespace recurd::hopper

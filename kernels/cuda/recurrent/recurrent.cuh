// The fused-recurrent kernel: row by row, in fp32, for any operator, type and head size.
#pragma once

#include "kernels/cuda/recurrent/feed.cuh"
#include "kernels/cuda/recurrent/step.cuh"

namespace recurd::recurrent
{

// Either all of a block's warps have both roles, or four have each. In the second case the rows
// must all be staged at once, and the job can leave no state but its last.
// Takes all of a job's rows in one band, whose state has been ordered. loaded(state) is called
// before the first.
template <int K, Form FORM, Role ROLE, int WIDTH, Layout LAYOUT, class Loaded>
DEVICE void run_job(const Launch &launch, const Job &job, const int64_t &slot,
                    const Sharing &sharing, Band band, StateTile<K, WIDTH, LAYOUT> &tile,
                    Loaded loaded)
{
    constexpr int OWN_BARRIER = ROLE == BOTH ? 0 : ROLE;
    const NamedBarrier all{0, ROLE == BOTH ? THREADS : 2 * THREADS}, alike{OWN_BARRIER, THREADS};
    const BlockMemory<K, FORM> memory(sharing);
    const Feed<K, FORM, OWN_BARRIER> feed(launch, job, slot, band, memory);
    for (int done = 0;; done += sharing.rows) {
        const int count = min(sharing.rows, feed.rows() - done);
        if (ROLE & STAGES_ROWS)
            feed.stage(done, count);
        if (ROLE & HOLDS_STATE) {
            State<K, WIDTH> state;
            const OutputColumn outputs(launch, job, band,
                                       opaque(state.first_column()) + state.own_column(),
                                       state.writes_column());
            float *own_part = ROLE == BOTH ? nullptr : tile.own_part(launch.destination(job));
            await_copies();
            ROLE == BOTH ? all.sync() : all.meet();
            tile.take(state);
            if (done == 0)
                loaded(state);
            const Row first(job.first_token, done, rows_per_token<FORM>(launch.call));
            if (ROLE == BOTH &&
                __builtin_expect(leaves_states(job) || launch.has_slot_per_token(), false) &&
                first.step == 0) {
                tile.put(state);
                alike.sync();
                leave_states(launch, job, first.token - job.first_token,
                             [&](const StateView &to) { tile.store(to); });
                alike.sync();
                tile.reread(state);
            }
            run_rows(launch.call, state, memory.rows, count, outputs);
            if (own_part) {
                tile.store_directly(state, own_part);
                return report_end(launch, job, state.size());
            }
            if (LAYOUT == Layout::V_FIRST && done + sharing.rows >= feed.rows() &&
                tile.turns_to(launch.destination(job))) {
                tile.store_turned(state, launch.destination(job));
                report_end(launch, job, state.size());
                if (ROLE & STAGES_ROWS)
                    feed.finish();
                return;
            }
            tile.put(state);
        } else {
            all.meet();
        }
        if (ROLE != BOTH || done + sharing.rows >= feed.rows())
            break;
        all.sync();
    }
    if (ROLE & HOLDS_STATE) {
        alike.sync();
        if (job.to)
            tile.store(launch.destination(job));
        State<K, WIDTH> state;
        tile.reread(state);
        report_end(launch, job, state.size());
    }
    if (ROLE & STAGES_ROWS)
        feed.finish();
}

} // namespace recurd::recurrent

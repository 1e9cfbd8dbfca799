// The role of the Hopper kernel that finds a block's jobs, one ahead of the loading warp.
//
// In a split advance those that find start states come first, for as long as the table has any
// left, then the chains, and then the block's share. If the lengths call for no cut, the block does
// not wait for the planning kernels. The first of those lets this launch begin only once all
// earlier work is over.
#pragma once

#include "kernels/cuda/chunk64/sm90/progress.cuh"
#include "kernels/cuda/chunk64/sm90/square_state.cuh"
#include "kernels/cuda/context_parallel/jobs.cuh"

namespace recurd::hopper
{

class PlanRole
{
  public:
    DEVICE PlanRole(const Launch &launch, Shared &shared) : launch(launch), order(shared.order)
    {
    }

    DEVICE void run()
    {
        JobQueue::Bookmark share{};
        if (launch.pass == Pass::OUTPUTS && find_share(share))
            post_starts();
        JobQueue queue(launch, share);
        for (Job job; queue.next(job);) {
            await_turn();
            if (!job.from_workspace)
                prefetch_state(launch, job);
            post(is_square(launch, launch.source(job)) ? Holds::START : Holds::CHUNK, &job);
        }
        await_turn();
        post(Holds::NO_MORE);
        await_last_kernel(); // so that this launch does not end before the plan
    }

  private:
    // Returns whether there are cuts.
    DEVICE bool find_share(JobQueue::Bookmark &share) const
    {
        const int head_group = blockIdx.x / launch.head_group;
#pragma unroll 1
        for (bool allows_cuts = true;; allows_cuts = false) {
            const Partition partition(launch, allows_cuts);
#pragma unroll 1
            for (int side = 0; side < 2; side++) {
                share.at = share.end;
                share.end = partition.start_of(head_group + side);
            }
            if (!uniform(partition.may_cut()))
                return false;
            await_last_kernel();
            if (!uniform(launch.workspace.table->drops_cuts))
                return true;
        }
    }

    // Who takes which job depends on timing, but no result does.
    DEVICE void post_starts()
    {
        const JobTable &table = *launch.workspace.table;
        const int jobs = table.summaries + table.warmups;
        for (;;) {
            await_turn();
            const int ticket =
                uniform(lane_index() == 0 ? atomicAdd(&progress(launch).jobs_taken, 1) : 0);
            if (ticket >= jobs)
                return post(Holds::CHAINS);
            post(Holds::SUMMARY, &table.jobs[ticket]);
        }
    }

    DEVICE void await_turn()
    {
        order.taken.wait(parity);
        parity ^= 1;
    }

    DEVICE void post(Holds first, const Job *job = nullptr) const
    {
        if (lane_index() == 0) {
            order.first = first;
            if (job)
                order.job = *job;
        }
        order.posted.arrive_as_warp();
    }

    const Launch &launch;
    Order &order;
    uint32_t parity = 1; // the first turn is free
};

} // namespace recurd::hopper

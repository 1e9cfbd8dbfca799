// Sharing the runs out among workers, on the device, so that a graph can replay any lengths.
//
// A *team* is a few neighbouring value heads of one key head, and a *head group* is one worker for
// each of them. The (sequence, team) pairs are laid end to end, and of n head groups, number c
// starts c / n of the way along. Costs are in chunks.
#pragma once

#include "kernels/cuda/primitives/launch.cuh"

#include <cmath>

namespace recurd
{

constexpr int RUN_COST = 1; // of loading and storing a state

// An empty sequence still takes one, to carry its state from initial to final.
HOST_DEVICE int chunks_in(int tokens)
{
    return tokens > 0 ? (tokens - 1) / CHUNK + 1 : 1;
}

// More cuts shorten the segments but lengthen the chain that corrects them.
HOST_DEVICE float smallest_share(int longest)
{
    return fmaxf(5, sqrtf(longest / 3.0f));
}

// How much sooner even shares end than whole runs do, in waves, if their start states were free.
HOST_DEVICE float saved_by_cuts(int total, int longest, int head_groups)
{
    const float even = float(total) / head_groups;
    return ceilf(even / longest) * longest - fmaxf(even, smallest_share(longest));
}

// What cuts are expected to cost, before the gates have been seen.
HOST_DEVICE float cost_of_cuts(int total, int longest, int head_groups, CutCosts costs)
{
    constexpr float SUMMARY_COST = 0.3; // per chunk of a share, if a quarter of the heads remember
    const float share = fminf(fmaxf(float(total) / head_groups, smallest_share(longest)), longest);
    return SUMMARY_COST * share + costs.stages;
}

struct Place {
    int sequence;
    int team;
    int chunk;

    DEVICE bool same_run(const Place &other) const
    {
        return sequence == other.sequence && team == other.team;
    }

    DEVICE bool before(const Place &other) const
    {
        return sequence != other.sequence ? sequence < other.sequence
               : team != other.team       ? team < other.team
                                          : chunk < other.chunk;
    }

    DEVICE Place next_run(int teams) const
    {
        return team + 1 < teams ? Place{sequence, team + 1, 0} : Place{sequence + 1, 0, 0};
    }
};

// A whole warp builds and queries one, and every lane gets the same answers.
class Partition
{
  public:
    DEVICE explicit Partition(const Launch &launch, bool allows_cuts = true)
        : launch(launch), teams(launch.call.shape.value_heads / launch.head_group),
          head_groups(launch.workers / launch.head_group)
    {
        int sum = 0, longest = 1;
        for (int sequence = lane_index(); sequence < launch.call.sequences; sequence += WARP) {
            const int own = cost(sequence);
            sum += own;
            longest = max(longest, own);
        }
        total = __reduce_add_sync(ALL_LANES, sum) * teams;
        longest = __reduce_max_sync(ALL_LANES, longest);
        saved = saved_by_cuts(total, longest, head_groups);
        cutting = launch.split == ADVANCE_SPLIT_ON ||
                  (launch.split == ADVANCE_SPLIT_AUTO && allows_cuts &&
                   cost_of_cuts(total, longest, head_groups, launch.cut_costs) < saved);
        if (cutting)
            head_groups = int(fminf(fmaxf(float(total) / smallest_share(longest), 1), head_groups));
    }

    DEVICE bool may_cut() const
    {
        return cutting;
    }

    // Whether the cuts still pay, if finding their start states takes each worker this many chunks.
    // The plan, which is a third of the stages' cost, has been paid for by then.
    DEVICE bool affords(int chunks) const
    {
        return launch.split == ADVANCE_SPLIT_ON || chunks + launch.cut_costs.stages * 2 / 3 < saved;
    }

    DEVICE Place start_of(int head_group) const
    {
        const unsigned share = unsigned(total) / head_groups, rest = total - share * head_groups;
        const int target =
            head_group < head_groups ? share * head_group + rest * head_group / head_groups : total;
        int passed = 0;
        for (int first = 0; target < total; first += WARP) {
            const int sequence = first + lane_index();
            const int own = sequence < launch.call.sequences ? cost(sequence) : 0;
            const int end = passed + running_sum(own);
            const unsigned beyond = __ballot_sync(ALL_LANES, end * teams > target);
            if (beyond) {
                const int found = __ffs(beyond) - 1;
                const int begin = __shfl_sync(ALL_LANES, end - own, found) * teams;
                return settle(first + found, __shfl_sync(ALL_LANES, own, found), target - begin);
            }
            passed = __shfl_sync(ALL_LANES, end, WARP - 1);
        }
        return {launch.call.sequences, 0, 0};
    }

  private:
    DEVICE int cost(int sequence) const
    {
        const int tokens = launch.length(sequence);
        return tokens < launch.short_below ? 0 : chunks_in(tokens) + RUN_COST;
    }

    // Moves a point to the nearer end of its run, unless it is worth a cut.
    DEVICE Place settle(int sequence, int cost, unsigned offset) const
    {
        constexpr int SHORTEST_SEGMENT = 2;
        const int team = offset / cost, chunk = offset - team * cost;
        if (cutting && min(chunk, cost - RUN_COST - chunk) >= SHORTEST_SEGMENT)
            return {sequence, team, chunk};
        const Place start{sequence, team, 0};
        return 2 * chunk < cost ? start : start.next_run(teams);
    }

    const Launch &launch;
    int teams;
    int head_groups;
    int total;
    float saved;
    bool cutting;
};

} // namespace recurd

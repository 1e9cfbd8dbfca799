// A warp's 16 columns of the state, in the kernels that take blocks of 16 rows.
#pragma once

#include "kernels/cuda/block16/block.cuh"
#include "kernels/cuda/context_parallel/jobs.cuh"
#include "kernels/cuda/primitives/fragment_state.cuh"

#include <cfloat>

namespace recurd::blockwise
{

template <class T, int K>
struct State : FragmentState<T, K> {
    using Base = FragmentState<T, K>;

    // A thread block may have more columns than K, and M has only K. States wider than a block are
    // rarely square, and the shorter code for that takes long to compile.
    DEVICE static bool is_square(const StateView &state, Extent extent, int first_column)
    {
        return K <= WIDEST && first_column < K && Base::is_square(state, extent);
    }

    // Multiplies the channels from 16 `block` on by their decays, of which this lane has four.
    DEVICE void decay_block(int block, const float4 &decay)
    {
#pragma unroll
        for (int i = 0; i < 8; i++)
            Base::s[8 * block + i] *= (&decay.x)[i % 2 + i / 4 * 2];
    }

    // Stores the state that a job ends with, and reports on it. The job `took_care` if any of its
    // blocks was careful.
    DEVICE void finish(const Launch &launch, const Job &job, Extent extent, int first_column,
                       bool took_care) const
    {
        const Workspace &workspace = launch.workspace;
        if (const StateView to = launch.destination(job); is_square(to, extent, first_column))
            Base::store_square(to, first_column);
        else if (to.data)
            Base::store(to, extent, first_column);
        report_end(launch, job, Base::size());
        if (job.warmup && launch.has_outputs() &&
            !agrees_with(launch.view(workspace.starts[job.warmup - workspace.table->cuts], true),
                         extent, first_column, took_care))
            job.warmup->refuted = true;
    }

  private:
    // Whether `other` differs by no more than two runs on operands of type T do. Where gates differ
    // between channels, only this can show that a warmup dropped nothing that mattered. Two plain
    // runs share most of their rounding errors. Near ill-conditioned blocks one may have been
    // careful where the other was not, and then they do not.
    DEVICE bool agrees_with(const StateView &other, Extent extent, int first_column,
                            bool took_care) const
    {
        const float tolerance = (took_care ? 2 : 1) * (IS_HALF<T> ? 1.0f / 1024 : 1.0f / 128);
        const float unit = 1 / fmaxf(largest_in_warp(Base::size()), FLT_MIN);
        float excess = 0;
        const auto compare = [&](int i, float x) {
            const float own = Base::s[i] * unit, difference = x * unit - own;
            excess += difference * difference - tolerance * tolerance * own * own;
        };
        if (is_square(other, extent, first_column)) {
            const float *first = Base::first_in_square(other, first_column);
#pragma unroll
            for (int i = 0; i < K / 2; i++)
                compare(i, first[Base::row_step(i) * K + Base::column_step(i)]);
        } else {
            Base::template for_each_element<float>(other, extent, first_column, compare);
        }
        return lane_sum(excess) <= 0;
    }
};

} // namespace recurd::blockwise

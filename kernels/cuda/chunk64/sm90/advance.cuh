// The role of the Hopper kernel that holds the state, and takes it through a job's chunks.
//
// `Step` is an AdvancingWarp that has the state and the algebra: delta.cuh, or additive.cuh. It is
// told when a job begins and ends, and is given each chunk with the job's tokens so far.
#pragma once

#include "kernels/cuda/chunk64/sm90/square_state.cuh"
#include "kernels/cuda/context_parallel/jobs.cuh"

namespace recurd::hopper
{

template <class Step>
class AdvanceRole
{
  public:
    DEVICE AdvanceRole(const AdvancingWarp &self, const Maps &maps)
        : launch(self.launch), step(self, maps)
    {
    }

    DEVICE void run()
    {
        for (Holds first; (first = step.await_stage()) != Holds::NO_MORE;)
            run_job(first);
    }

  private:
    static constexpr bool HAS_DELTA = Step::HAS_DELTA;

    DEVICE int group_column() const
    {
        return slice_column<HAS_DELTA>() + step.group * SLICE;
    }

    DEVICE int first_column() const
    {
        return group_column() + step.warp * BLOCK;
    }

    // Every stage has a copy, but a load from there is slow beside wgmma's.
    DEVICE const Job &job() const
    {
        return step.notes().job;
    }

    DEVICE Extent extent() const
    {
        return {opaque(launch.call.shape.key_dim), opaque(launch.columns(job()))};
    }

    DEVICE void run_job(Holds first)
    {
        const int tokens = uniform(job().tokens);
        if (HAS_DELTA && uniform(group_column() >= launch.columns(job())))
            return sit_out(tokens);
        const bool watched =
            Step::OUTPUTS && __any_sync(ALL_LANES, job().warmup || leaves_states(job()));
        load_state(first);
        step.begin(job());

        int done = 0;
        for (;; done += CHUNK) {
            if (watched)
                show(done / CHUNK);
            step.take_chunk(done, tokens);
            if (done + CHUNK >= tokens)
                break;
            step.move_on();
        }

        step.end(done, tokens);
        store_state(launch.destination(job()));
        report_end(launch, job(), step.state.size());
        step.release();
    }

    DEVICE void load_state(Holds first)
    {
        if (HAS_DELTA && __builtin_expect(first == Holds::START, true)) {
            const StateView from = launch.source(job());
            step.await(&Notes::ready);
            load_square(step.state, from, step, first_column() / BLOCK);
            step.move_on();
        } else {
            step.state.load(launch, job(), extent(), first_column());
        }

        // Otherwise ptxas gives the state other registers in each way of loading it.
        wgmma::pin<64>(step.state.s);
    }

    DEVICE void store_state(const StateView &to) const
    {
        if (__builtin_expect(HAS_DELTA && is_square(launch, to), true))
            store_square(step.state, to, first_column() / BLOCK);
        else if (to.data)
            step.state.store(to, extent(), first_column());
    }

    // For a group that has none of the job's columns.
    DEVICE void sit_out(int tokens)
    {
        for (int done = CHUNK; done < tokens; done += CHUNK)
            step.move_on();
        step.release();
    }

    // Does what the job asks for before its chunk number `chunk`, if anything.
    DEVICE void show(int chunk) const
    {
        if (job().warmup && chunk == job().warmup_chunk)
            record_size(&job().warmup->size_before, step.state.size());
        if (__builtin_expect(job().chunk_states || chunk == job().checkpoint_chunk, false))
            leave_states(launch, job(), chunk * CHUNK, [&](const StateView &to) {
                step.state.template store<false>(to, extent(), first_column());
            });
    }

    const Launch &launch;
    Step step;
};

} // namespace recurd::hopper

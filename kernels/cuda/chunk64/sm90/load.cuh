// The role of the Hopper kernel that fills the stages, and sends their outputs away.
#pragma once

#include "kernels/cuda/chunk64/sm90/pipeline.cuh"
#include "kernels/cuda/chunk64/weights.cuh"

namespace recurd::hopper
{

template <class T>
class LoadRole : Cursor
{
  public:
    DEVICE LoadRole(const Launch &launch, const Maps &maps, Shared &shared)
        : Cursor(shared, true), launch(launch), maps(maps)
    {
    }

    DEVICE void run()
    {
        for (uint32_t parity = 0;; parity ^= 1) {
            Order &order = shared.order;
            order.posted.wait(parity);
            const Holds first = Holds(uniform(int(order.first)));
            job_word = reinterpret_cast<const uint32_t *>(&order.job)[lane_index() % JOB_WORDS];
            if (first == Holds::NO_MORE)
                break;
            if (first < Holds::SUMMARY)
                pass_on(first);
            if (first > Holds::CHAINS)
                load_job(order, first == Holds::SUMMARY);
            else
                order.taken.arrive_as_warp();
        }
#pragma unroll 1
        for (int stage = 0; stage < STAGES; stage++)
            pass_on(Holds::NO_MORE);
    }

  private:
    static constexpr int JOB_WORDS = sizeof(Job) / sizeof(uint32_t);
    static_assert(JOB_WORDS <= WARP);

    DEVICE void load_job(Order &order, bool backward)
    {
        const Job &job = order.job;
        const GateReader reader(launch.call, job.head);
        const Heads heads(launch, job);
        const bool blank = uniform(job.kind == Job::BLANK);
        const int step = backward ? -CHUNK : CHUNK;
        int left = uniform(job.tokens);
        int token = uniform(job.first_token) + (backward ? left - CHUNK : 0);
        ChunkGates next_gates(reader, token, blank ? 0 : left);
        do {
            const TokenSpan span{token, blank ? 0 : min(CHUNK, left)};
            const SummedGates gates = next_gates.summed(reader);
            if (left <= CHUNK)
                order.taken.arrive_as_warp();
            await(&Notes::released);
            if (elected()) {
                load_keys(maps, tiles(), notes().loaded, heads.key, span, !backward);
                send_outputs();
                notes().holds = backward ? Holds::SUMMARY : Holds::CHUNK;
                notes().outputs = {token, min(CHUNK, left)};
            }
            copy_job();
            store_factors(gates);
            notes().loaded.arrive_as_warp();
            await_stored_panels();
            if (elected())
                load_values(heads.value, span);
            leave(&Notes::ready);
            token += step;
            left -= CHUNK;
            next_gates = ChunkGates(reader, token, blank ? 0 : left);
        } while (left > 0);
    }

    // A stage without a chunk.
    DEVICE void pass_on(Holds holds)
    {
        await(&Notes::released);
        if (elected()) {
            send_outputs();
            notes().holds = holds;
            notes().state_parity = state_parity;
        }
        state_parity ^= holds == Holds::START;
        copy_job();
        notes().loaded.arrive_as_warp();
        await_stored_panels();
        leave(&Notes::ready);
    }

    DEVICE void copy_job() const
    {
        __syncwarp();
        if (lane_index() < JOB_WORDS)
            reinterpret_cast<uint32_t *>(&notes().job)[lane_index()] = job_word;
    }

    // An L2 norm is known only to the weighing group, which then does the rest.
    DEVICE void store_factors(const SummedGates &gates) const
    {
        const op_options &options = launch.call.options;
        gates.store(notes().factors);
        __syncwarp();
        if (!options.qk_l2norm)
#pragma unroll
            for (const int token : {lane_index(), WARP + lane_index()})
                scale_token<T>(notes().factors, options, token, 1, 1);
    }

    // One thread calls these two.
    DEVICE void load_values(int head, TokenSpan span) const
    {
        notes().ready.expect_bytes(PANELS * sizeof(Panel));
#pragma unroll
        for (int i = 0; i < PANELS; i++)
            load_panel(tiles().v[i], maps.v, head, slice_column<true>() + i * Panel::SIDE, span,
                       notes().ready);
    }

    DEVICE void send_outputs() const
    {
        if (notes().holds != Holds::CHUNK)
            return;
#pragma unroll
        for (int i = 0; i < PANELS; i++)
            store_panel(tiles().v[i], maps.o, notes().job.head,
                        slice_column<true>() + i * Panel::SIDE, notes().outputs);
    }

    const Launch &launch;
    const Maps &maps;
    uint32_t state_parity = 0;
    uint32_t job_word; // each lane holds one
};

} // namespace recurd::hopper

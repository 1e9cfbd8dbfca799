// The loading warp: it walks the thread block's jobs, and brings each block of rows into a stage.
#pragma once

#include "kernels/cuda/block16/sm90/stage.cuh"
#include "kernels/cuda/context_parallel/jobs.cuh"
#include "kernels/cuda/primitives/gates.cuh"

namespace recurd::channels
{

// Beta, for the blocks of a job. A lane has a token of one of two blocks, and its token of the next
// two is on its way.
class Betas
{
  public:
    DEVICE Betas(const Call &call, int head, int first_token, int tokens)
        : gates(call, head), token(first_token + lane_index()), left(tokens - lane_index())
    {
        fetch();
    }

    DEVICE void store_next(PerRow &to)
    {
        if (side == 0) {
            own = left > 0 ? gates.convert(raw, {token, 0, 1}).beta : 0;
            token += WARP;
            left -= WARP;
            fetch();
        }
        if (const unsigned row = lane_index() - side * BLOCK; row < BLOCK)
            to.of[row] = own;
        side ^= 1;
    }

  private:
    using Gates = RowGates<Form::PER_CHANNEL>;

    DEVICE void fetch()
    {
        raw = gates.fetch({token, 0, 1}, left > 0);
    }

    Gates gates;
    int token, left; // the one that is on its way, and how many there are from it on
    Gates::Raw raw;
    float own;
    int side = 0;
};

// Which rows of the inputs a job takes, as TMA wants to be told: the same in every lane.
template <class C>
class Source
{
  public:
    DEVICE Source(const Launch &launch, const Job &job)
        : call(launch.call), head(uniform(job.head)), key_head(uniform(launch.key_head(job.head))),
          has_values(uniform(job.kind == Job::STATE))
    {
    }

    // One thread calls this. A copy of no rows gives zeros.
    DEVICE void start_copies(const Maps &maps, TokenSpan span, Strips<C> (&panels)[C::PANELS],
                             AsyncBarrier &landed) const
    {
        const bool wide_gates = has_wide_gates(call);
        landed.expect_bytes((3 + C::OUTPUTS + 2 * C::RANK_TWO + wide_gates) * C::PANELS *
                            sizeof(Strip));
#pragma unroll
        for (int i = 0; i < C::PANELS; i++) {
            auto &strips = panels[i];
            const auto copy = [&](Strip &to, const CUtensorMap &map, int head, int column,
                                  bool present = true) {
                load_panel(to.panel(), map, head, i * Panel::SIDE + column,
                           {span.first, present ? span.rows : 0}, landed);
            };
            copy(strips.gates[0], maps.g, head, 0, call.inputs[OP_G].data);
            if (wide_gates)
                copy(strips.gates[1], maps.g, head, Panel::SIDE / 2);
            copy(strips.a, C::RANK_TWO ? maps.a : maps.k, key_head, 0);
            if constexpr (C::RANK_TWO) {
                copy(strips.k, maps.k, key_head, 0);
                copy(strips.b, maps.b, key_head, 0);
            }
            if (C::OUTPUTS)
                copy(strips.q, maps.q, key_head, 0);
            copy(strips.v, maps.v, head, blockIdx.y * C::K, has_values);
        }
    }

  private:
    const Call &call;
    const int head, key_head;
    const bool has_values;
};

static_assert(BRIEF_WARMUP == BLOCK);

template <class C>
class Loader
{
  public:
    DEVICE Loader(const Launch &launch, const Maps &maps, Shared<C> &shared)
        : launch(launch), call(launch.call), maps(maps), shared(shared)
    {
    }

    DEVICE void run()
    {
        JobQueue queue(launch);
        for (Job job; queue.next(job);)
            if (uniform(int(blockIdx.y) * C::K < launch.columns(job)))
                load_job(job);
#pragma unroll 1
        for (int warp = 0; warp < C::PREPARING; warp++) {
            Notes<C> &notes = claim_stage();
            if (lane_index() == 0)
                notes.span.rows = Notes<C>::FINISHED;
            hand_over();
        }
    }

  private:
    DEVICE void load_job(const Job &job)
    {
        const op_shape &shape = call.shape;
        const ChannelParameter parameter(launch, job.sequence, job.head);
        const auto parameters = Fetched<C::K / WARP>::across_warp(parameter.tensor, parameter.row,
                                                                  parameter.offset, shape.key_dim);
        const Fetched<1> log_rate = fetch_element(call.inputs[OP_A_LOG], 0, job.head, C::DELTA);
        const Source<C> source(launch, job);
        const bool blank = uniform(job.kind == Job::BLANK);
        if (job.from && lane_index() == 0)
            prefetch_bytes(job.from, shape.key_dim * shape.value_dim *
                                         element_bytes(launch.source(job).dtype));

        const int lead = uniform(job.warms_up ? BRIEF_WARMUP : 0);
        const uint32_t last_flags =
            job.warmup && job.warmup->is_brief ? ENDS_JOB | CHECKS_WARMUP : ENDS_JOB;
        int token = uniform(job.first_token) - lead, left = uniform(job.tokens) + lead;
        Betas betas(call, job.head, token, blank ? 0 : left);
        do {
            const TokenSpan span{token, blank ? 0 : min(BLOCK, left)};
            Notes<C> &notes = claim_stage();
            if (elected()) {
                source.start_copies(maps, span, shared.strips[stage.index],
                                    shared.loaded[load.index]);
                notes.job = job;
                notes.span = span;
                notes.flags = left <= BLOCK ? last_flags : token < job.first_token ? WARMS_UP : 0;
                if (leaves_states(job) && left > 0 && (token - job.first_token) % CHUNK == 0)
                    notes.flags |= LEAVES_STATES;
            }
            if (C::DELTA && lane_index() == 0)
                notes.rate = fast_exp2(float(M_LOG2E) * log_rate[0]);
#pragma unroll
            for (int i = 0; i < C::K / WARP; i++)
                notes.parameters[i * WARP + lane_index()] = parameters[i];
            if constexpr (C::DELTA)
                betas.store_next(notes.beta);
            hand_over();
            token += BLOCK;
            left -= BLOCK;
        } while (left > 0);
    }

    DEVICE Notes<C> &claim_stage()
    {
        shared.released[stage.index].wait(stage.parity ^ 1); // the first round is free
        return shared.notes[stage.index];
    }

    DEVICE void hand_over()
    {
        shared.loaded[load.index].arrive_as_warp();
        stage.advance();
        load.advance();
    }

    const Launch &launch;
    const Call &call;
    const Maps &maps;
    Shared<C> &shared;
    Turn<C::STAGES> stage;
    Turn<C::LOAD_BARRIERS> load;
};

} // namespace recurd::channels

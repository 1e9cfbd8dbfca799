// The loading warp: it walks the thread block's jobs, and brings each block of rows into a stage.
#pragma once

#include "kernels/cuda/block16/sm90/stage.cuh"
#include "kernels/cuda/context_parallel/jobs.cuh"
#include "kernels/cuda/primitives/gates.cuh"

namespace recurd::channels
{

// Beta, and any gate per head, for the blocks of a job. A lane has a row of one of two blocks, and
// its row of the next two is on its way.
template <class C>
class BlockGates
{
  public:
    DEVICE BlockGates(const Call &call, int head, int first_token, int tokens)
        : order(call), gates(call, head), first_token(first_token), left(tokens)
    {
        gates.fetch_parameters();
        fetch();
    }

    DEVICE void store_next(Notes<C> &notes)
    {
        if (side == 0) {
            const Gate converted = gates.convert(raw, own_row());
            own = order.has(lane_index(), left) ? converted : Gate{};
            first_token += 2 * order.tokens();
            left -= 2 * order.tokens();
            fetch();
        }
        if (const unsigned row = lane_index() - side * BLOCK; row < BLOCK) {
            notes.write.of[row] = own.beta;
            if (C::PRODUCT)
                notes.parameters[row] = own.g;
        }
        side ^= 1;
    }

  private:
    using Gates = RowGates<C::PRODUCT ? Form::PER_HEAD : Form::PER_CHANNEL>;

    DEVICE Row own_row() const
    {
        return {first_token, unsigned(lane_index()), order.rows_per_token()};
    }

    DEVICE void fetch()
    {
        raw = gates.fetch(own_row(), order.has(lane_index(), left));
    }

    const RowOrder<C> order;
    Gates gates;
    int first_token, left; // of the tokens, from those that are on their way
    typename Gates::Raw raw;
    Gate own;
    int side = 0;
};

template <class C>
class Loader
{
  public:
    DEVICE Loader(const Launch &launch, const Maps &maps, Shared<C> &shared)
        : launch(launch), call(launch.call), maps(maps), shared(shared), order(launch.call)
    {
    }

    DEVICE void run()
    {
        JobQueue queue(launch);
        for (Job job; queue.next(job);)
            if (uniform(first_column() < launch.columns(job)))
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
    DEVICE static int first_column()
    {
        return blockIdx.y * C::K;
    }

    DEVICE void load_job(const Job &job)
    {
        const op_shape &shape = call.shape;
        const ChannelParameter parameter(launch, job.sequence, job.head);
        const auto parameters = Fetched<C::K / WARP>::across_warp(parameter.tensor, parameter.row,
                                                                  parameter.offset, shape.key_dim);
        const Fetched<1> log_rate = fetch_element(call.inputs[OP_A_LOG], 0, job.head, C::DELTA);
        const int head = uniform(job.head), key_head = uniform(launch.key_head(job.head));
        const bool blank = uniform(job.kind == Job::BLANK),
                   has_values = uniform(job.kind == Job::STATE);
        if (job.from && lane_index() == 0)
            prefetch_bytes(job.from, shape.key_dim * shape.value_dim *
                                         element_bytes(launch.source(job).dtype));

        int token = uniform(job.first_token), left = uniform(job.tokens);
        BlockGates<C> gates(call, head, token, blank ? 0 : left);
        do {
            const TokenSpan span{token, blank ? 0 : min(order.tokens(), left)};
            Notes<C> &notes = claim_stage();
            if (elected()) {
                if constexpr (C::PRODUCT)
                    copy_steps(key_head, head, span, has_values);
                else
                    copy_tokens(key_head, head, span, has_values);
                notes.job = job;
                notes.span = span;
                notes.flags = left <= order.tokens() ? ENDS_JOB : 0;
                if (leaves_states(job) && left > 0 && (token - job.first_token) % CHUNK == 0)
                    notes.flags |= LEAVES_STATES;
            }
            if (C::DELTA && !C::PRODUCT && lane_index() == 0)
                notes.rate = fast_exp2(float(M_LOG2E) * log_rate[0]);
            if constexpr (!C::PRODUCT)
#pragma unroll
                for (int i = 0; i < C::K / WARP; i++)
                    notes.parameters[i * WARP + lane_index()] = parameters[i];
            if constexpr (C::DELTA)
                gates.store_next(notes);
            hand_over();
            token += order.tokens();
            left -= order.tokens();
        } while (left > 0);
    }

    // One thread calls one of these two. A copy of no rows gives zeros.
    DEVICE void copy_tokens(int key_head, int head, TokenSpan span, bool has_values) const
    {
        const advance_tensor &g = call.inputs[OP_G];
        const bool wide_gates = has_wide_gates(call);
        AsyncBarrier &landed = shared.loaded[load.index];
        landed.expect_bytes((3 + C::OUTPUTS + 2 * C::RANK_TWO + wide_gates) * C::PANELS *
                            sizeof(Strip));
#pragma unroll
        for (int i = 0; i < C::PANELS; i++) {
            auto &strips = shared.strips[stage.index][i];
            const auto copy = [&](Strip &to, const CUtensorMap &map, int head, int column,
                                  bool present = true) {
                load_panel(to.panel(), map, head, i * Panel::SIDE + column,
                           {span.first, present ? span.rows : 0}, landed);
            };
            copy(strips.gates[0], maps.g, head, 0, g.data);
            if (wide_gates)
                copy(strips.gates[1], maps.g, head, Panel::SIDE / 2);
            copy(strips.a, C::RANK_TWO ? maps.a : maps.k, key_head, 0);
            if constexpr (C::RANK_TWO) {
                copy(strips.k, maps.k, key_head, 0);
                copy(strips.b, maps.b, key_head, 0);
            }
            if (C::OUTPUTS)
                copy(strips.q, maps.q, key_head, 0);
            copy(strips.v, maps.v, head, first_column(), has_values);
        }
    }

    // The heads of a token's later steps follow those of its first.
    DEVICE void copy_steps(int key_head, int head, TokenSpan span, bool has_values) const
    {
        const int units = order.tokens() * 8; // of one copy
        AsyncBarrier &landed = shared.loaded[load.index];
        landed.expect_bytes((2 * sizeof(Strip) + C::OUTPUTS * units * sizeof(uint4)) * C::PANELS);
#pragma unroll
        for (int i = 0; i < C::PANELS; i++) {
            Strips &strips = shared.strips[stage.index][i];
            const int column = i * Panel::SIDE;
            if (C::OUTPUTS)
                load_panel(strips.q.panel(), maps.q, key_head, column, span, landed);
#pragma unroll 1
            for (int step = 0; step < order.rows_per_token(); step++) {
                const auto part_of = [&](Strip &strip) -> Panel & {
                    return reinterpret_cast<Panel &>(strip.units[step * units]);
                };
                load_panel(part_of(strips.a), maps.k, step * call.shape.key_heads + key_head,
                           column, span, landed);
                load_panel(part_of(strips.v), maps.v, step * call.shape.value_heads + head,
                           first_column() + column, {span.first, has_values ? span.rows : 0},
                           landed);
            }
        }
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
    const RowOrder<C> order;
    Turn<C::STAGES> stage;
    Turn<C::LOAD_BARRIERS> load;
};

} // namespace recurd::channels

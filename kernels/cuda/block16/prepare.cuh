// A preparing warp: all of a block that does not involve the state.
#pragma once

#include "kernels/cuda/block16/channel_prepare.cuh"
#include "kernels/cuda/block16/head_prepare.cuh"
#include "kernels/cuda/block16/load.cuh"

namespace recurd::blockwise
{

// A stage's tiles, as a Place for channel_pass.cuh.
template <class C, class Stage>
struct TilePlace : BlockInputs<C, 2> {
    static constexpr int WIDTH = 1;

    Stage &stage;

    // What takes the place of 16-bit gates is twice as wide, so the last go first.
    DEVICE static int first_of(int turn)
    {
        return C::KEY_BLOCKS - 1 - turn;
    }

    DEVICE void read_gates(Floats (&g)[WIDTH], int first) const
    {
        if (has_wide_gates(this->call)) {
#pragma unroll
            for (int i = 0; i < 8; i++)
                g[0][i] = stage.tiles.g.template row<float>(
                    fragment_column(i))[first * BLOCK + fragment_row(i)];
            return;
        }
        const Fragment block = stage.tiles.g.block(first).load_transposed();
#pragma unroll
        for (int i = 0; i < 8; i++)
            g[0][i] = this->call.inputs[OP_G].dtype == RECURD_F16 ? element_of<half>(block, i)
                                                                  : element_of<bf16>(block, i);
    }

    DEVICE BlockAddress in(Part part, int first, int) const
    {
        return stage.block(part, first);
    }

    DEVICE void move_on(int) const
    {
    }
};

template <class T, int K, Form FORM>
class Preparer
{
  public:
    DEVICE Preparer(const Launch &launch, Header<K, FORM> &header, int index)
        : launch(launch), call(launch.call), header(header), job(header.current.job),
          stage(header.stage(call, index)), index(index)
    {
    }

    DEVICE void run(const Roles &roles)
    {
        const int per_token = rows_per_token<FORM>(call), total = job.tokens * per_token;
        if constexpr (FORM == Form::PER_CHANNEL)
            rate = expf(fetch_element(call.inputs[OP_A_LOG], 0, job.head)[0]);
        RowGates<FORM> gates(call, job.head);
        gates.fetch_parameters();
        for (int first = index * BLOCK; first < total;) {
            const int rows = job.kind == Job::BLANK ? 0 : min(BLOCK, total - first);
            const Row row(job.first_token, first + own_row(), per_token);
            const auto raw = gates.fetch(row, own_row() < rows);
            BlockRows(job, per_token, first, rows).load(header.sources, stage.tiles);
            const Gate converted = gates.convert(raw, row),
                       gate = own_row() < rows ? converted : Gate{};
            if constexpr (FORM == Form::PER_CHANNEL)
                if (lane_index() < BLOCK)
                    stage.notes.beta.of[own_row()] = gate.beta;
            await_copies();
            __syncwarp();
            if constexpr (!gates_channels(FORM)) {
                mark(HeadPreparation<T, K>(launch, stage).run(gate));
            } else if (__builtin_expect(!prepare_channels(rows), false)) {
                __syncwarp();
                continue;
            }
            roles.prepared(index).arrive();
            roles.released(index).sync();
            if (launch.has_outputs())
                BlockRows(job, per_token, first, min(BLOCK, total - first))
                    .store(header.outputs, stage.tiles.v);
            __syncwarp();
            first += roles.stages * BLOCK;
        }
    }

  private:
    DEVICE void mark(bool careful) const
    {
        if (lane_index() == 0)
            stage.careful = careful;
    }

    // Returns false if the block must be loaded again, to be taken carefully.
    DEVICE bool prepare_channels(int rows)
    {
        const bool careful = has_failed || guess.expects_care();
        bool needs_care;
        with_case<T, K, FORM>(launch, careful, [&](auto which, auto is_careful) {
            using Place = TilePlace<decltype(which), Stage<K, FORM>>;
            needs_care =
                ChannelPreparation<Place, decltype(is_careful)::value>(
                    {{call, header.spans, stage.notes, header.parameters, rate, rows}, stage})
                    .run();
        });
        if (careful)
            guess.note(launch, needs_care);
        mark(careful);
        has_failed = needs_care && !careful;
        return !has_failed;
    }

    const Launch &launch;
    const Call &call;
    Header<K, FORM> &header;
    const Job &job;
    Stage<K, FORM> &stage;
    const int index;
    float rate = 0; // e^A_log
    CareGuess guess;
    bool has_failed = false; // a plain pass, on this block
};

} // namespace recurd::blockwise

// A preparing warp: all of a block that does not involve the state.
#pragma once

#include "kernels/cuda/block16/channel_prepare.cuh"
#include "kernels/cuda/block16/sm90/load.cuh"

namespace recurd::channels
{

// A stage's strips, as a Place for channel_pass.cuh.
template <class C, bool CAREFUL>
class StripPlace : public BlockInputs<C, C::LAGS>
{
  public:
    static constexpr int WIDTH = C::RANK_TWO || CAREFUL ? 1 : 2;

    DEVICE StripPlace(const Call &call, Shared<C> &shared, int stage)
        : StripPlace(call, shared, shared.notes[stage], shared.strips[stage][0])
    {
    }

    DEVICE static int first_of(int turn)
    {
        return turn;
    }

    DEVICE void read_gates(Floats (&g)[WIDTH], unsigned first) const
    {
        const auto read_narrow = [&](auto type) {
#pragma unroll
            for (int step = 0; step < WIDTH; step++) {
                const Fragment block = in(strips.gates[0], step).load_transposed();
#pragma unroll
                for (int i = 0; i < 8; i++)
                    g[step][i] = element_of<decltype(type)>(block, i);
            }
        };
        if (this->call.inputs[OP_G].dtype == RECURD_BF16)
            return read_narrow(bf16{});
        if (!has_wide_gates(this->call))
            return read_narrow(half{});
        Strip *halves = (&strips)[first / Panel::BLOCKS].gates;
        const int channel = CAREFUL ? first % Panel::BLOCKS * BLOCK / 2 : first % 2 * BLOCK;
        const uint32_t own =
            opaque(shared_address(&halves[CAREFUL ? 0 : first / 2 % 2].panel().element(
                fragment_column(0), 2 * (channel + fragment_row(0)))));
#pragma unroll
        for (int i = 0; i < 8 * WIDTH; i++) {
            const int row = (i & 1) + (i & 4) * 2, step = i / 8, is_late = i / 2 % 2;
            const int eights = CAREFUL ? step : 2 * step + is_late;
            g[step][i % 8] = shared_at<float>((own ^ row % 8 * 16 ^ eights * 32) + row * 128 +
                                              (CAREFUL ? is_late * sizeof(Strip) : 0));
        }
    }

    DEVICE BlockAddress in(Part part, int, int step) const
    {
        return in(strips.holding(part), step);
    }

    DEVICE void move_on(unsigned first)
    {
        const unsigned column = first % Panel::BLOCKS, next = (first + WIDTH) % Panel::BLOCKS;
        place = opaque((place ^ (column ^ next) * BLOCK * 2) + (next == 0 ? sizeof strips : 0));
    }

  private:
    DEVICE StripPlace(const Call &call, const Shared<C> &shared, Notes<C> &notes, Strips<C> &strips)
        : BlockInputs<C, C::LAGS>{call,       shared.spans,
                                  notes,      notes.parameters,
                                  notes.rate, uniform(notes.span.rows)},
          strips(strips), place(strips.a.block(0).own)
    {
        if (CAREFUL && has_wide_gates(call))
            spread_gates();
    }

    // The two parts of D K would overwrite gates in fp32 that have not been read yet. This moves
    // each 16 channels' gates to where those parts go: the first eight to one strip, the rest to
    // the other.
    DEVICE void spread_gates() const
    {
        const int half = lane_index() / BLOCK;
#pragma unroll 1
        for (int panel = 0; panel < C::PANELS; panel++) {
            Strip *halves = (&strips)[panel].gates;
            uint4 units[8];
#pragma unroll
            for (int i = 0; i < 8; i++)
                units[i] = halves[half].panel().unit(own_row(), i);
            __syncwarp();
#pragma unroll
            for (int i = 0; i < 8; i++)
                halves[i / 2 % 2].panel().unit(own_row(), 4 * half + i / 4 * 2 + i % 2) = units[i];
        }
        __syncwarp();
    }

    // The strip is named by its likeness in the stage's first panel.
    DEVICE BlockAddress in(const Strip &strip, int step) const
    {
        return {(place ^ step * BLOCK * 2) + uint32_t(&strip - &strips.a) * uint32_t(sizeof strip)};
    }

    Strips<C> &strips; // of the first panel
    uint32_t place;    // this lane's address of the loop's current channels, in the strip `a`
};

template <class C>
class Preparer
{
  public:
    DEVICE Preparer(const Launch &launch, const Maps &maps, Shared<C> &shared, int warp)
        : launch(launch), call(launch.call), maps(maps), shared(shared),
          warp(warp), stage{warp}, load{warp}
    {
    }

    DEVICE void run()
    {
        for (;; stage.advance(C::PREPARING), load.advance(C::PREPARING)) {
            shared.loaded[load.index].wait(load.parity);
            if (uniform(notes().span.rows) == Notes<C>::FINISHED)
                return;
            if constexpr (C::SOLVES)
                prepare_either_way();
            else
                prepare<false>();
            fence_for_async_reads();
            shared.ready[stage.index].arrive_as_warp();
        }
    }

  private:
    DEVICE Notes<C> &notes() const
    {
        return shared.notes[stage.index];
    }

    // Returns whether the block needs care.
    template <bool CAREFUL>
    DEVICE bool prepare() const
    {
        return ChannelPreparation<StripPlace<C, CAREFUL>, CAREFUL>({call, shared, stage.index})
            .run();
    }

    DEVICE void prepare_either_way()
    {
        // Without outputs, which job follows which depends on timing, and no result may.
        if (!C::OUTPUTS &&
            uniform(notes().span.first - notes().job.first_token) < C::PREPARING * BLOCK)
            guess = {};
        if (__builtin_expect(!guess.expects_care(), true)) {
            if (__builtin_expect(!prepare<false>(), true))
                return;
            reload();
        }
        guess.note(launch, prepare<true>());
        if (lane_index() == 0)
            mark_careful();
    }

    DEVICE void mark_careful() const
    {
        const advance_tensor &v = call.inputs[OP_V];
        Notes<C> &own = notes();
        own.flags |= IS_CAREFUL;
        own.values = static_cast<const bf16 *>(v.data) + own.span.first * v.token_stride +
                     launch.head_offset(OP_V, own.job.head);
        own.value_rows = own.job.kind == Job::STATE ? own.span.rows : 0;
        count_careful_chunk(launch);
    }

    // Puts the strips back as the loading warp left them.
    DEVICE void reload()
    {
        const Source<C> source(launch, notes().job);
        const TokenSpan span{uniform(notes().span.first), uniform(notes().span.rows)};
        AsyncBarrier &landed = shared.reloaded[warp];
        fence_for_async_reads();
        __syncwarp();
        if (elected())
            source.start_copies(maps, span, shared.strips[stage.index], landed);
        landed.arrive_as_warp();
        landed.wait(reloads++ % 2);
    }

    const Launch &launch;
    const Call &call;
    const Maps &maps;
    Shared<C> &shared;
    const int warp;
    Turn<C::STAGES> stage;
    Turn<C::LOAD_BARRIERS> load;
    CareGuess guess;
    unsigned reloads = 0;
};

} // namespace recurd::channels

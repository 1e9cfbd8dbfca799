// A preparing warp's pass over the channels of a block with a gate per channel: it turns the rows
// into E Q, E A, D K and D B, and sums the triangles. A CAREFUL pass splits every operand that
// feeds the state into a high and a low part.
//
// Each kernel keeps the rows in its own way, which a `Place` hides:
//
//   WIDTH                   sixteens of channels at a time, for the sake of independent work
//   first_of(turn)          the first of those, in each turn of the loop
//   read_gates(g, first)    their gates, with a row for each channel
//   in(part, first, step)   where a Part of the sixteen `step` on from that one lies
//   move_on(first)          called after each turn
#pragma once

#include "kernels/cuda/block16/anchors.cuh"
#include "kernels/cuda/block16/channel_block.cuh"
#include "kernels/cuda/block16/gate_transform.cuh"

namespace recurd::blockwise
{

DEVICE bool has_wide_gates(const Call &call)
{
    return call.inputs[OP_G].data && call.inputs[OP_G].dtype == RECURD_F32;
}

// What every Place has besides.
template <class C, int LAGS>
struct BlockInputs {
    using Case = C;

    const Call &call;
    const Spans<LAGS> &spans;
    ChannelNotes<C::K, C::RANK_TWO> &notes;
    const float *parameters; // a ChannelParameter
    float rate;              // e^A_log
    int rows;
};

// The inputs of 16 channels.
struct Rows {
    Fragment q, k, a, b;
};

// Above their diagonals these hold nothing of use, and on them nothing exact.
struct Triangles {
    Floats query_key = {}, delta_k = {}, query_b = {}, delta_b = {};
};

// Dot products within one row, which no gate enters.
struct RowSums {
    float query_key = 0;
    float query_other = 0; // q.b, or else q.q
    float strength = 0;    // -a.b, or else k.k
};

template <class Place, bool CAREFUL>
class ChannelPass
{
  public:
    using C = typename Place::Case;
    using T = typename C::Element;
    using Operand = OperandType<T, CAREFUL>;

    DEVICE explicit ChannelPass(const Place &place)
        : place(place), call(place.call), transform(call.options, place.rate),
          lag(C::RANK_TWO || (!C::DELTA && call.reads_first))
    {
    }

    DEVICE void run()
    {
#pragma unroll 1
        for (int turn = 0; turn < C::KEY_BLOCKS; turn += WIDTH) {
            const int first = Place::first_of(turn);
            const Fragment so_far = spans(0).so_far.load();
            Floats g[WIDTH], sums[WIDTH];
            place.read_gates(g, first);
            convert_gates(g, first);
            SplitGates gates[WIDTH];
#pragma unroll
            for (int i = 0; i < WIDTH; i++)
                (gates[i] = SplitGates(g[i])).sum(so_far, sums[i]);
            const float reach =
                largest_magnitude<8 * WIDTH>([&](int i) { return sums[i / 8][i % 8]; });
            if (__builtin_expect(__all_sync(ALL_LANES, reach <= ANCHOR_REACH<T>), true)) {
                float4 decays[WIDTH];
#pragma unroll
                for (int i = 0; i < WIDTH; i++)
                    note_decay(first + i, sums[i]);
                __syncwarp();
#pragma unroll
                for (int i = 0; i < WIDTH; i++)
                    decays[i] = decay_of(first + i);
                Rows x[WIDTH];
#pragma unroll
                for (int i = 0; i < WIDTH; i++)
                    x[i] = read_rows({first, i});
#pragma unroll
                for (int i = 0; i < WIDTH; i++)
                    take_mild({first, i}, x[i], gates[i], sums[i], decays[i]);
            } else {
#pragma unroll
                for (int i = 0; i < WIDTH; i++)
                    note_decay(first + i, sums[i]);
                __syncwarp();
#pragma unroll
                for (int i = 0; i < WIDTH; i++)
                    take_steep({first, i}, gates[i]);
            }
            place.move_on(first);
        }
        sum_rows();
    }

    Triangles triangles;
    RowSums row_sums[2]; // of this lane's two rows
    RangeWatch<Operand> range;

  private:
    static constexpr int WIDTH = Place::WIDTH;

    DEVICE const SpansToRow &spans(int lag) const
    {
        return place.spans.by_lag[lag];
    }

    // The number of 16 channels: `step` on from the first of this turn of the loop.
    struct Index {
        int first, step;
    };

    DEVICE BlockAddress in(Part part, Index index) const
    {
        return place.in(part, index.first, index.step);
    }

    DEVICE Rows read_rows(Index index) const
    {
        Rows x{};
        x.k = x.a = in(Part::K, index).load();
        if (C::OUTPUTS)
            x.q = in(Part::Q, index).load();
        if constexpr (C::RANK_TWO) {
            x.a = in(Part::A, index).load();
            x.b = in(Part::B, index).load();
        }
        return x;
    }

    DEVICE void convert_gates(Floats (&gates)[WIDTH], int first) const
    {
        const auto for_each = [&](auto convert) {
#pragma unroll
            for (int i = 0; i < WIDTH; i++)
                convert(gates[i], place.parameters + (first + i) * BLOCK);
        };
        if (!C::DELTA || !call.options.gate_in_kernel)
            return for_each([&](Floats &g, const float *) { transform.plain(g); });
        if (call.options.lower_bound != 0)
            for_each([&](Floats &g, const float *biases) { transform.bounded(g, biases); });
        else
            for_each([&](Floats &g, const float *biases) { transform.unbounded(g, biases); });
        if (__builtin_expect(place.rows < BLOCK, false))
            for_each([&](Floats &g, const float *) {
#pragma unroll
                for (int i = 0; i < 8; i++)
                    g[i] = fragment_column(i) < opaque(place.rows) ? g[i] : 0;
            });
    }

    // `sums` are of the gates so far.
    DEVICE void take_mild(Index index, const Rows &x, const SplitGates &gates, const Floats &sums,
                          const float4 &decay)
    {
        WriteFactors write;
        powers_of(sums, write.anchored, -1);
#pragma unroll
        for (int i = 0; i < 8; i++)
            write.state[i] = (&decay.x)[i % 2 + i / 4 * 2];
        const ReadFactors read = mild_read_factors(sums);
        if constexpr (C::DELTA) {
            take<true>(index, x, read, read, write);
        } else {
            Floats lagging;
            gates.sum(spans(lag).so_far.load(), lagging);
            const ReadFactors early = mild_read_factors(lagging);
            take<true>(index, x, C::RANK_TWO ? read : early, early, write);
        }
    }

    // The rows are read late, to spare registers.
    DEVICE void take_steep(Index index, const SplitGates &gates)
    {
        const WriteFactors write =
            steep_write_factors(gates, spans(0).own_anchor.load(), place.spans.rest.load());
        const ReadFactors read = steep_read_factors(gates, spans(0));
        if constexpr (C::DELTA) {
            take<false>(index, read_rows(index), read, read, write);
        } else {
            const ReadFactors early = steep_read_factors(gates, spans(lag));
            take<false>(index, read_rows(index), C::RANK_TWO ? read : early, early, write);
        }
    }

    // e, for this lane's channels.
    DEVICE float4 &decay_of(int index) const
    {
        return place.notes.decay[4 * index + lane_index() % 4];
    }

    DEVICE void note_decay(int index, const Floats &sums) const
    {
        const float4 own{fast_exp2(sums[2]), fast_exp2(sums[3]), fast_exp2(sums[6]),
                         fast_exp2(sums[7])};
        if (lane_index() >= WARP - 4) // the last row
            decay_of(index) = own;
    }

    template <bool MILD>
    DEVICE void take(Index index, const Rows &x, const ReadFactors &on_query,
                     const ReadFactors &on_delta_key, const WriteFactors &on_writers)
    {
        Floats q, k, a, b;
        unpack_rows(index.first + index.step, x, q, k, a, b);
        const Reader query(q, on_query), delta_key(a, on_delta_key);
        const Writer key(k, on_writers, MILD);
        keep<CAREFUL>(key.state, index, Part::DK, Part::DK_LOW);
        if (C::OUTPUTS) {
            keep<false>(query.state, index, Part::EQ, Part::EQ);
            add<MILD>(triangles.query_key, query, key);
        }
        if (C::SOLVES) {
            keep<CAREFUL>(delta_key.state, index, Part::EA, Part::EA_LOW);
            add<MILD>(triangles.delta_k, delta_key, key);
        }
        if constexpr (C::RANK_TWO) {
            const Writer other(b, on_writers, MILD);
            keep<CAREFUL>(other.state, index, Part::DB, Part::DB_LOW);
            if (C::OUTPUTS)
                add<MILD>(triangles.query_b, query, other);
            add<MILD>(triangles.delta_b, delta_key, other);
        }
    }

    template <bool WITH_LOW>
    DEVICE void keep(const Floats &x, Index index, Part high, Part low)
    {
        const SplitBlock<Operand> parts(x);
        range.see(parts.high);
        in(high, index).store(parts.high);
        if (WITH_LOW)
            in(low, index).store(parts.low);
    }

    template <bool MILD>
    DEVICE static void add(Floats &triangle, const Reader &left, const Writer &right)
    {
        if constexpr (CAREFUL || (IS_HALF<T> && !MILD))
            add_to<bf16, true>(triangle, left, right);
        else
            add_to<T, false>(triangle, left, right);
    }

    // Also adds to the row sums.
    DEVICE void unpack_rows(int index, const Rows &x, Floats &q, Floats &k, Floats &a, Floats &b)
    {
        const float *parameters = place.parameters + index * BLOCK;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            q[i] = C::OUTPUTS ? element_of<T>(x.q, i) : 0;
            k[i] = element_of<T>(x.k, i);
            a[i] = element_of<T>(x.a, i);
            b[i] = C::RANK_TWO ? element_of<T>(x.b, i) : 0;
        }
        if (C::RANK_TWO && call.inputs[OP_KK].data)
#pragma unroll
            for (int i = 0; i < 8; i++)
                expand_rate(k[i], a[i], b[i], parameters[fragment_column(i)]);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            RowSums &sums = row_sums[i / 2 % 2];
            const float bonus = !C::SOLVES && lag ? parameters[fragment_column(i)] : 1;
            if (C::OUTPUTS)
                sums.query_key += q[i] * (k[i] * bonus);
            if (C::OUTPUTS && C::SOLVES)
                sums.query_other += q[i] * (C::RANK_TWO ? b[i] : q[i]);
            if (C::SOLVES)
                sums.strength += a[i] * (C::RANK_TWO ? -b[i] : k[i]);
        }
    }

    DEVICE void sum_rows()
    {
#pragma unroll
        for (RowSums &sums : row_sums) {
            if (C::OUTPUTS)
                sums.query_key = lane_sum<1, 4>(sums.query_key);
            if (C::OUTPUTS && C::SOLVES)
                sums.query_other = lane_sum<1, 4>(sums.query_other);
            if (C::SOLVES)
                sums.strength = lane_sum<1, 4>(sums.strength);
        }
    }

    Place place;
    const Call &call;
    const GateTransform transform;
    const bool lag; // a's decay, or RWKV-6's r's, stops short of its own row
};

} // namespace recurd::blockwise

// A preparing warp's pass over the channels of a block: it rewrites the strips, and sums the
// triangles. A careful block gets a second pass, which splits every operand that feeds the state
// into a high and a low part. The strips no longer hold the inputs then, so it reads them again.
#pragma once

#include "kernels/cuda/block16/sm90/gate_transform.cuh"

namespace recurd::channels
{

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

template <class C>
class ChannelPass
{
  public:
    DEVICE ChannelPass(const Launch &launch, Shared<C> &shared, int stage)
        : launch(launch), call(launch.call), shared(shared), strips(shared.strips[stage][0]),
          notes(shared.notes[stage]), rows(uniform(notes.span.rows)),
          transform(call.options, notes.rate), lag(C::RANK_TWO || (!C::DELTA && call.reads_first)),
          place(strips.a.block(0).own)
    {
    }

    DEVICE void take_plainly()
    {
#pragma unroll 1
        for (int first = 0; first < C::KEY_BLOCKS; first += WIDTH) {
            const Fragment so_far = span(shared.spans[0].so_far);
            Floats g[WIDTH], sums[WIDTH];
            read_gates(g, first);
            convert_gates(g, first);
            SplitGates gates[WIDTH];
#pragma unroll
            for (int i = 0; i < WIDTH; i++)
                (gates[i] = SplitGates(g[i])).sum(so_far, sums[i]);
            const float reach =
                largest_magnitude<8 * WIDTH>([&](int i) { return sums[i / 8][i % 8]; });
            if (__builtin_expect(__all_sync(ALL_LANES, reach <= ANCHOR_REACH), true)) {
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
                    x[i] = read_rows(i);
#pragma unroll
                for (int i = 0; i < WIDTH; i++)
                    take_mild({first, i}, x[i], gates[i], sums[i], decays[i]);
            } else {
#pragma unroll
                for (int i = 0; i < WIDTH; i++)
                    note_decay(first + i, sums[i]);
#pragma unroll
                for (int i = 0; i < WIDTH; i++)
                    take_steep<false>(
                        {first, i}, [&] { return read_rows(i); }, gates[i]);
            }
            move_on(first, WIDTH);
        }
        sum_rows();
    }

    DEVICE void take_carefully()
    {
        Floats next_gates;
        fetch_gates(next_gates, 0);
#pragma unroll 1
        for (int index = 0; index < C::KEY_BLOCKS; index++) {
            Floats g[1];
            const Rows x = fetch_rows(index);

#pragma unroll
            for (int i = 0; i < 8; i++)
                g[0][i] = bits_to_float(__float_as_uint(next_gates[i]), call.inputs[OP_G].dtype);
            fetch_gates(next_gates, index + 1);
            convert_gates(g, index);
            const SplitGates gates(g[0]);
            take_steep<true>(
                {index, 0}, [&] { return x; }, gates);
            move_on(index, 1);
        }
        sum_rows();
    }

    Triangles triangles;
    RowSums row_sums[2]; // of this lane's two rows

  private:
    // Sixteens of channels at a time, for the sake of independent work.
    static constexpr int WIDTH = C::RANK_TWO ? 1 : 2;

    DEVICE static Fragment span(const uint4 *stored)
    {
        const uint4 own = stored[lane_index()];
        return {own.x, own.y, own.z, own.w};
    }

    DEVICE Spans spans(int lag) const
    {
        const StoredSpans &stored = shared.spans[lag];
        return {span(stored.so_far), span(stored.own_anchor), span(stored.early_anchor)};
    }

    // The number of 16 channels: `step` on from the first of this turn of the loop.
    struct Index {
        int first, step;
    };

    // Those channels in a strip, which is named by its likeness in the stage's first panel.
    DEVICE BlockAddress in(const Strip &strip, int step) const
    {
        return {(place ^ step * BLOCK * 2) + uint32_t(&strip - &strips.a) * uint32_t(sizeof strip)};
    }

    DEVICE void move_on(unsigned first, unsigned count)
    {
        const unsigned column = first % Panel::BLOCKS, next = (first + count) % Panel::BLOCKS;
        place = opaque((place ^ (column ^ next) * BLOCK * 2) + (next == 0 ? sizeof strips : 0));
    }

    DEVICE Rows read_rows(int step) const
    {
        Rows x{};
        x.k = x.a = in(strips.a, step).load();
        if (C::OUTPUTS)
            x.q = in(strips.q, step).load();
        if constexpr (C::RANK_TWO) {
            x.k = in(strips.k, step).load();
            x.b = in(strips.b, step).load();
        }
        return x;
    }

    // With a row for each channel.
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
        if (call.inputs[OP_G].dtype == RECURD_BF16)
            return read_narrow(bf16{});
        if (!has_wide_gates(call))
            return read_narrow(half{});
        Panel &panel = (&strips)[first / Panel::BLOCKS].gates[first / 2 % 2].panel();
        const uint32_t own = opaque(shared_address(
            &panel.element(fragment_column(0), 2 * (first % 2 * BLOCK + fragment_row(0)))));
#pragma unroll
        for (int i = 0; i < 8 * WIDTH; i++) {
            const int row = (i & 1) + (i & 4) * 2, channel = (i & 2) * 4 + i / 8 * BLOCK;
            g[i / 8][i % 8] = shared_at<float>((own ^ row % 8 * 16 ^ channel * 4) + row * 128);
        }
    }

    // These two read global memory. The gates come as their bits.

    DEVICE Rows fetch_rows(int index) const
    {
        const int channels = call.shape.key_dim - index * BLOCK;
        const int offset = launch.head_offset(OP_Q, notes.job.head) + index * BLOCK;
        const auto fetch = [&](op_input input) {
            const advance_tensor &tensor = call.inputs[input];
            const bf16 *own = in_global(static_cast<const bf16 *>(tensor.data)) +
                              (notes.span.first + fragment_row(0)) * tensor.token_stride +
                              (offset + fragment_column(0));
            Fragment block{};
#pragma unroll
            for (int i = 0; i < 4; i++)
                if (fragment_row(2 * i) < rows && i / 2 * 8 < channels)
                    block.pairs[i] = reinterpret_cast<const uint32_t &>(
                        own[i % 2 * 8 * tensor.token_stride + i / 2 * 8]);
            return block;
        };
        Rows x{};
        x.k = x.a = fetch(OP_K);
        if (C::OUTPUTS)
            x.q = fetch(OP_Q);
        if constexpr (C::RANK_TWO) {
            x.a = fetch(OP_A);
            x.b = call.inputs[OP_KK].data ? fetch(OP_KK) : fetch(OP_B);
        }
        return x;
    }

    DEVICE void fetch_gates(Floats &g, int index) const
    {
        const advance_tensor &tensor = call.inputs[OP_G];
        const int offset = launch.head_offset(OP_G, notes.job.head) + index * BLOCK;
        const int channels = call.shape.key_dim - index * BLOCK;
        const auto fetch = [&](const auto *data) {
            const auto *own = in_global(data) +
                              (notes.span.first + fragment_column(0)) * tensor.token_stride +
                              (offset + fragment_row(0));
#pragma unroll
            for (int i = 0; i < 8; i++) {
                const int row = (i & 1) + (i & 4) * 2, channel = (i & 2) * 4;
                const bool present = fragment_column(i) < rows && channel < channels;
                g[i] = __uint_as_float(present ? own[row * tensor.token_stride + channel] : 0);
            }
        };
        if (has_wide_gates(call))
            fetch(static_cast<const uint32_t *>(tensor.data));
        else
            fetch(static_cast<const uint16_t *>(tensor.data));
    }

    template <int COUNT>
    DEVICE void convert_gates(Floats (&gates)[COUNT], int first) const
    {
        const auto for_each = [&](auto convert) {
#pragma unroll
            for (int i = 0; i < COUNT; i++)
                convert(gates[i], notes.parameters + (first + i) * BLOCK);
        };
        if (!C::DELTA || !call.options.gate_in_kernel)
            return for_each([&](Floats &g, const float *) { transform.plain(g); });
        if (call.options.lower_bound != 0)
            for_each([&](Floats &g, const float *biases) { transform.bounded(g, biases); });
        else
            for_each([&](Floats &g, const float *biases) { transform.unbounded(g, biases); });
        if (__builtin_expect(rows < BLOCK, false))
            for_each([&](Floats &g, const float *) {
#pragma unroll
                for (int i = 0; i < 8; i++)
                    g[i] = fragment_column(i) < opaque(rows) ? g[i] : 0;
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
            take<false, true>(index, x, read, read, write);
        } else {
            Floats lagging;
            gates.sum(span(shared.spans[lag].so_far), lagging);
            const ReadFactors early = mild_read_factors(lagging);
            take<false, true>(index, x, C::RANK_TWO ? read : early, early, write);
        }
    }

    // The rows are asked for late, to spare registers.
    template <bool CAREFUL, class GetRows>
    DEVICE void take_steep(Index index, GetRows get_rows, const SplitGates &gates)
    {
        const Spans plain = spans(0);
        const WriteFactors write =
            steep_write_factors(gates, plain.own_anchor, span(shared.rest_span));
        const ReadFactors read = steep_read_factors(gates, plain);
        if constexpr (C::DELTA) {
            take<CAREFUL, false>(index, get_rows(), read, read, write);
        } else {
            const ReadFactors early = steep_read_factors(gates, spans(lag));
            take<CAREFUL, false>(index, get_rows(), C::RANK_TWO ? read : early, early, write);
        }
    }

    // e, for this lane's channels.
    DEVICE float4 &decay_of(int index) const
    {
        return notes.decay[4 * index + lane_index() % 4];
    }

    DEVICE void note_decay(int index, const Floats &sums) const
    {
        const float4 own{fast_exp2(sums[2]), fast_exp2(sums[3]), fast_exp2(sums[6]),
                         fast_exp2(sums[7])};
        if (lane_index() >= WARP - 4) // the last row
            decay_of(index) = own;
    }

    template <bool CAREFUL, bool MILD>
    DEVICE void take(Index index, const Rows &x, const ReadFactors &on_query,
                     const ReadFactors &on_delta_key, const WriteFactors &on_writers)
    {
        Floats q, k, a, b;
        unpack_rows(index.first + index.step, x, q, k, a, b);
        const auto keep = [&](const Split &block, Strip &high, Strip &low) {
            in(high, index.step).store(block.high);
            if (CAREFUL)
                in(low, index.step).store(block.low);
        };
        const Reader query = reader(q, on_query), delta_key = reader(a, on_delta_key);
        const Writer key = writer<MILD>(k, on_writers);
        keep(key.state, strips.gates[0], strips.gates[1]);
        if (C::OUTPUTS) {
            in(strips.q, index.step).store(query.state.high);
            add_to<CAREFUL>(triangles.query_key, query, key);
        }
        if (C::SOLVES) {
            keep(delta_key.state, strips.a, strips.v);
            add_to<CAREFUL>(triangles.delta_k, delta_key, key);
        }
        if constexpr (C::RANK_TWO) {
            const Writer other = writer<MILD>(b, on_writers);
            keep(other.state, strips.b, strips.k);
            if (C::OUTPUTS)
                add_to<CAREFUL>(triangles.query_b, query, other);
            add_to<CAREFUL>(triangles.delta_b, delta_key, other);
        }
    }

    // Also adds to the row sums.
    DEVICE void unpack_rows(int index, const Rows &x, Floats &q, Floats &k, Floats &a, Floats &b)
    {
        const float *parameters = notes.parameters + index * BLOCK;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            q[i] = C::OUTPUTS ? element_of<bf16>(x.q, i) : 0;
            k[i] = element_of<bf16>(x.k, i);
            a[i] = element_of<bf16>(x.a, i);
            b[i] = C::RANK_TWO ? element_of<bf16>(x.b, i) : 0;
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

    const Launch &launch;
    const Call &call;
    Shared<C> &shared;
    StripsOf<C> &strips; // of the first panel
    Notes<C> &notes;
    const int rows;
    const GateTransform transform;
    const bool lag; // a's decay, or RWKV-6's r's, stops short of its own row
    uint32_t place; // this lane's address of the loop's current channels, in the strip `a`
};

} // namespace recurd::channels

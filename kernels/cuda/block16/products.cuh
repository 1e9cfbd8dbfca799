// The triangles <X, Y> of a block, and for a gate per channel the tiles E Q, E A, D K and D B.
//
// Such a gate sits inside the dot product, so the decay between rows j < i must be split into a
// factor for each, around an anchor. With the block's start as the anchor, one product gives the
// whole triangle, but row j's factor 1 / E can overflow. Then the triangle is built from squares
// instead: for the rows of an aligned group of 16, 8, 4 or 2, the anchor lies between its halves,
// and no factor exceeds 1. The channels come 16 at a time, and take the first way until some
// cannot.
//
// Every factor is 2 to a sum of gates. The sums are a product too, with a matrix of ones and zeros,
// so they never come from a difference, and arrive in the layout of the rows that they scale.
#pragma once

#include "kernels/cuda/block16/stage.cuh"
#include "kernels/cuda/primitives/gates.cuh"

namespace recurd::blockwise
{

// Above the diagonal they hold nothing of use, and those of delta keys hold nothing on it either.
struct Products {
    Floats query_key = {}, delta_k = {}, query_b = {}, delta_b = {};
    float mildest_gate = 0; // no channel's gates add up to more
    bool overflowed = false;
};

DEVICE bool on_diagonal(int index)
{
    return fragment_row(index) == fragment_column(index);
}

// With a gate per head, which prepare() brings in afterwards.
template <class T, int K>
DEVICE Products multiply_rows(const Launch &launch, Stage<K, Form::PER_HEAD> &stage)
{
    const bool outputs = launch.has_outputs(), norms = launch.call.options.qk_l2norm;
    const auto multiply = [](Floats &to, const Tile<K> &left, const Tile<K> &right) {
        pipelined<K / BLOCK>(
            [&](int i) {
                return FragmentPair{left.block(i).load(), right.right_operand(i)};
            },
            [&](int, const FragmentPair &pair) {
                multiply_transposed<T>(to, pair.first, pair.second);
            });
    };
    Products products;
    Floats query_query = {};
    if (outputs)
        multiply(products.query_key, stage.tiles.q, stage.tiles.k);
    if (!norms && !uses_delta<Form::PER_HEAD>(launch.call))
        return products;
    multiply(products.delta_k, stage.tiles.k, stage.tiles.k);
    if (outputs && norms)
        multiply(query_query, stage.tiles.q, stage.tiles.q);
#pragma unroll
    for (const int i : {0, 1, 6, 7})
        if (on_diagonal(i)) {
            stage.key_norm.of[fragment_row(i)] = products.delta_k[i];
            stage.query_norm.of[fragment_row(i)] = query_query[i];
        }
    return products;
}

// The gates of 16 channels, as the sum of two fp16 matrices with a row for each channel.
class GateBlock
{
  public:
    DEVICE explicit GateBlock(const Floats &gates)
    {
        Floats scaled;
#pragma unroll
        for (int i = 0; i < 8; i++)
            scaled[i] = gate_log2(gates[i], SCALE);
        high = pack_floats<half>(scaled);
        low = pack_block<half>([&](int i) { return scaled[i] - element_of<half>(high, i); });
    }

    // Picks for each row the gates of those rows m for which includes(row, m).
    template <class Includes>
    DEVICE static Fragment span(Includes includes)
    {
        return pack_block<half>(
            [&](int i) { return includes(fragment_row(i), fragment_column(i)) ? 1 / SCALE : 0; });
    }

    DEVICE void sum(const Fragment &span, Floats &sums) const
    {
#pragma unroll
        for (float &x : sums)
            x = 0;
        multiply_transposed<half>(sums, span, low);
        multiply_transposed<half>(sums, span, high);
    }

    DEVICE void decay(const Fragment &span, Floats &factors) const
    {
        sum(span, factors);
#pragma unroll
        for (float &x : factors)
            x = fast_exp2(x);
    }

  private:
    // Keeps the mildest gates above fp16's last bit, and LOWEST_LOG within its range.
    static constexpr float SCALE = 256;

    Fragment high, low;
};

template <class T, int K, Form FORM>
class ChannelProducts
{
  public:
    DEVICE ChannelProducts(const Launch &launch, Stage<K, FORM> &stage, int rows,
                           const float *parameters)
        : call(launch.call), stage(stage), rows(rows), parameters(parameters),
          outputs(launch.has_outputs()), has_delta(uses_delta<FORM>(call)),
          lag(RANK_TWO || reads_first<FORM>(call))
    {
    }

    DEVICE Products run(const ChannelGates &transform)
    {
        products.mildest_gate = LOWEST_LOG * BLOCK;
        int index = !outputs    ? (has_delta ? take_mild<false, true, RANK_TWO>(transform)
                                             : take_mild<false, false, false>(transform))
                    : has_delta ? take_mild<true, true, RANK_TWO>(transform)
                    : lag       ? take_mild<true, false, true>(transform)
                                : take_mild<true, false, false>(transform);
#pragma unroll 1
        for (; __builtin_expect(index < K / BLOCK, false); index++)
            take_steep(index, read_gates(index, transform));
        finish();
        return products;
    }

  private:
    static constexpr bool RANK_TWO = FORM == Form::RANK_TWO;

    // How far from 0 a sum of gates may be for the block's start to serve as the anchor.
    static constexpr float REACH = IS_HALF<T> ? 6 : 80;

    struct Channels {
        Floats q = {}, k, a, b;
    };

    DEVICE static void unpack_block(const BlockAddress &address, Floats &to)
    {
        const Fragment block = address.load();
#pragma unroll
        for (int i = 0; i < 8; i++)
            to[i] = element_of<T>(block, i);
    }

    DEVICE static Fragment scaled(const Floats &x, const Floats &factors)
    {
        return pack_block<T>([&](int i) { return x[i] * factors[i]; });
    }

    DEVICE GateBlock read_gates(int index, const ChannelGates &transform) const
    {
        const advance_tensor &tensor = call.inputs[OP_G];
        Floats g;
        if (tensor.data && tensor.dtype == RECURD_F32) {
#pragma unroll
            for (int i = 0; i < 8; i++)
                g[i] = stage.tiles.g.template row<float>(
                    fragment_column(i))[index * BLOCK + fragment_row(i)];
        } else {
            const Fragment block = stage.tiles.g.block(index).load_transposed();
#pragma unroll
            for (int i = 0; i < 8; i++)
                g[i] = tensor.dtype == RECURD_F16 ? element_of<half>(block, i)
                                                  : element_of<bf16>(block, i);
        }
        if (!RANK_TWO && transform.transforms()) {
#pragma unroll
            for (int i = 0; i < 8; i++)
                g[i] += parameters[index * BLOCK + fragment_row(i)];
            transform.apply<true>(g);
#pragma unroll
            for (int i = 0; i < 8; i++)
                g[i] = fragment_column(i) < rows ? g[i] : 0;
        }
        return GateBlock(g);
    }

    // Also adds to the diagonals and the norms, which no gate enters.
    DEVICE Channels read_channels(int index, bool outputs, bool has_delta, bool lag)
    {
        Channels x;
        if (outputs)
            unpack_block(stage.tiles.q.block(index), x.q);
        unpack_block(stage.tiles.k.block(index), x.k);
        const auto parameter = [&](int i) {
            return parameters[index * BLOCK + fragment_column(i)];
        };
        if constexpr (RANK_TWO) {
            unpack_block(stage.tiles.a.block(index), x.a);
            unpack_block(stage.tiles.b.block(index), x.b);
            if (call.inputs[OP_KK].data)
#pragma unroll
                for (int i = 0; i < 8; i++)
                    expand_rate(x.k[i], x.a[i], x.b[i], parameter(i));
        }
#pragma unroll
        for (int i = 0; i < 8; i++) {
            RowSums &sums = row_sums[i / 2 % 2];
            if constexpr (!RANK_TWO)
                x.a[i] = x.k[i];
            if (outputs)
                sums.query_key += x.q[i] * (lag && !RANK_TWO ? x.k[i] * parameter(i) : x.k[i]);
            if (outputs && has_delta)
                sums.query_other += x.q[i] * (RANK_TWO ? x.b[i] : x.q[i]);
            if (has_delta)
                sums.strength += x.a[i] * (RANK_TWO ? -x.b[i] : x.k[i]);
        }
        return x;
    }

    DEVICE static Fragment so_far()
    {
        return GateBlock::span([](int row, int m) { return m <= row; });
    }

    DEVICE static Fragment before()
    {
        return GateBlock::span([](int row, int m) { return m < row; });
    }

    // From the sums so far, and their powers.
    DEVICE void note_decay(int index, const Floats &sums, const Floats &factors)
    {
        if (lane_index() >= WARP - 4) // the last row
            stage.decay[4 * index + lane_index() % 4] = {factors[2], factors[3], factors[6],
                                                         factors[7]};
        products.mildest_gate =
            fmaxf(products.mildest_gate, fmaxf(fmaxf(sums[2], sums[3]), fmaxf(sums[6], sums[7])));
    }

    // With the block's start as the anchor, for as many of the channels as that serves. Returns
    // their number, in sixteens.
    template <bool OUTPUTS, bool HAS_DELTA, bool LAG>
    DEVICE int take_mild(const ChannelGates &transform)
    {
#pragma unroll 1
        for (int index = 0; index < K / BLOCK; index++) {
            const GateBlock gates = read_gates(index, transform);
            Floats sums, factors, lagging, inverses;
            gates.sum(so_far(), sums);
            if (LAG)
                gates.decay(before(), lagging);
            if (!__all_sync(ALL_LANES,
                            largest_magnitude<8>([&](int i) { return sums[i]; }) <= REACH))
                return index;
#pragma unroll
            for (int i = 0; i < 8; i++) {
                factors[i] = fast_exp2(sums[i]);
                inverses[i] = fast_exp2(-sums[i]);
                lagging[i] = LAG ? lagging[i] : factors[i];
            }
            note_decay(index, sums, factors);
            Floats whole; // the decay across the block
#pragma unroll
            for (const int i : {2, 3, 6, 7})
                whole[i - 2] = whole[i] =
                    __shfl_sync(ALL_LANES, factors[i], WARP - 4 + lane_index() % 4);

            Channels x = read_channels(index, OUTPUTS, HAS_DELTA, LAG);
            const Fragment q = scaled(x.q, RANK_TWO ? factors : lagging), a = scaled(x.a, lagging);
            if (OUTPUTS)
                stage.tiles.q.block(index).store(q);
            if (HAS_DELTA)
                stage.delta_keys().block(index).store(a);
            const auto take_writers = [&](Floats &writers, const BlockAddress &to,
                                          Floats &with_query, Floats &with_delta_key) {
#pragma unroll
                for (int i = 0; i < 8; i++)
                    writers[i] *= inverses[i];
                keep(to, scaled(writers, whole));
                const Fragment anchored = pack_floats<T>(writers);
                if (OUTPUTS)
                    multiply_transposed<T>(with_query, q, anchored);
                if (HAS_DELTA)
                    multiply_transposed<T>(with_delta_key, a, anchored);
            };
            take_writers(x.k, stage.written_keys().block(index), products.query_key,
                         products.delta_k);
            if constexpr (RANK_TWO)
                take_writers(x.b, stage.tiles.b.block(index), products.query_b, products.delta_b);
        }
        return K / BLOCK;
    }

    DEVICE void take_steep(int index, const GateBlock &gates)
    {
        const Channels x = read_channels(index, outputs, has_delta, lag);
        Floats sums, factors;
        gates.sum(so_far(), sums);
#pragma unroll
        for (int i = 0; i < 8; i++)
            factors[i] = fast_exp2(sums[i]);
        note_decay(index, sums, factors);
        if (outputs && (RANK_TWO || !lag))
            stage.tiles.q.block(index).store(scaled(x.q, factors));
        if (lag)
            gates.decay(before(), factors);
        if (outputs && !RANK_TWO && lag)
            stage.tiles.q.block(index).store(scaled(x.q, factors));
        if (has_delta)
            stage.delta_keys().block(index).store(scaled(x.a, factors));

        gates.decay(GateBlock::span([](int row, int m) { return m > row; }), factors);
        keep(stage.written_keys().block(index), scaled(x.k, factors));
        if constexpr (RANK_TWO)
            keep(stage.tiles.b.block(index), scaled(x.b, factors));
#pragma unroll 1
        for (int side = outputs || has_delta ? BLOCK / 2 : 0; side > 0; side /= 2)
            add_squares(x, gates, side);
    }

    DEVICE void keep(const BlockAddress &address, const Fragment &block)
    {
        range.see(block);
        address.store(block);
    }

    // The part of the triangles where the later half of a group of 2 `side` rows meets the earlier.
    DEVICE void add_squares(const Channels &x, const GateBlock &gates, int side)
    {
        const auto from_anchor = [&](int lag) {
            return GateBlock::span([&](int row, int m) {
                return row & side ? m >= (row & -side) && m + lag <= row
                                  : m > row && m <= (row | (side - 1));
            });
        };
        Floats factors;
        gates.decay(from_anchor(lag), factors);
        const Fragment a = scaled(x.a, factors);
        if constexpr (RANK_TWO)
            gates.decay(from_anchor(0), factors);
        const Fragment q = scaled(x.q, factors);
        const auto add = [&](Floats &to, const Fragment &left, const Floats &right) {
            Floats square = {};
            multiply_transposed<T>(square, left, scaled(right, factors));
#pragma unroll
            for (int i = 0; i < 8; i++)
                if (((fragment_row(i) ^ fragment_column(i)) & -side) == side)
                    to[i] += square[i];
        };
        if (outputs)
            add(products.query_key, q, x.k);
        if (has_delta)
            add(products.delta_k, a, x.k);
        if constexpr (RANK_TWO) {
            if (outputs)
                add(products.query_b, q, x.b);
            add(products.delta_b, a, x.b);
        }
    }

    DEVICE void finish()
    {
#pragma unroll
        for (RowSums &sums : row_sums)
            sums = {lane_sum<1, 4>(sums.query_key), lane_sum<1, 4>(sums.query_other),
                    lane_sum<1, 4>(sums.strength)};
#pragma unroll
        for (const int i : {0, 1, 6, 7})
            if (on_diagonal(i)) {
                const RowSums &sums = row_sums[i / 2 % 2];
                products.query_key[i] = sums.query_key;
                (RANK_TWO ? products.query_b[i] : stage.query_norm.of[fragment_row(i)]) =
                    sums.query_other;
                stage.key_norm.of[fragment_row(i)] = sums.strength;
            }
        for (const int bit : {1, 2})
            products.mildest_gate = fmaxf(products.mildest_gate,
                                          __shfl_xor_sync(ALL_LANES, products.mildest_gate, bit));
        products.mildest_gate = __shfl_sync(ALL_LANES, products.mildest_gate, WARP - 1);
        products.overflowed = range.overflowed();
    }

    struct RowSums {
        float query_key = 0;
        float query_other = 0; // q.b, or else q.q
        float strength = 0;    // -a.b, or else k.k
    };

    const Call &call;
    Stage<K, FORM> &stage;
    const int rows;
    const float *parameters;
    const bool outputs, has_delta;
    const bool lag; // a's decay, or RWKV-6's r's, stops short of its own row
    Products products;
    RowSums row_sums[2];
    RangeWatch<T> range;
};

} // namespace recurd::blockwise

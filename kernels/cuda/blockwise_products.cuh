// The triangles <X, Y> of a block, and for a gate per channel the tiles E Q, E A, D K and D B.
//
// Such a gate sits inside the dot product, so the decay between rows j < i must be split into a
// factor for each, around an anchor. With the block's start as the anchor, one product gives the
// whole triangle, but row j's factor 1 / E can overflow. Then the triangle is built from squares
// instead: for the rows of an aligned group of 16, 8, 4 or 2, the anchor lies between its halves,
// and no factor exceeds 1. Each 16 channels choose for themselves.
//
// Every factor is 2 to a sum of gates. The sums are a product too, with a matrix of ones and zeros,
// so they never come from a difference, and arrive in the layout of the rows that they scale.
#pragma once

#include "kernels/cuda/blockwise_stage.cuh"
#include "kernels/cuda/gates.cuh"

namespace recurd::blockwise
{

using Floats = float[8]; // a lane's part of 16 x 16

// Above the diagonal they hold nothing of use, and those of erasers hold nothing on it either.
struct Products {
    Floats query_key = {}, eraser_key = {}, query_b = {}, eraser_b = {};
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
            [&](int i) { return FragmentPair{left.block(i).load(), right.right_operand(i)}; },
            [&](int, const FragmentPair &pair) { multiply_transposed<T>(to, pair.first, pair.second); });
    };
    Products products;
    Floats query_query = {};
    if (outputs)
        multiply(products.query_key, stage.tiles.q, stage.tiles.k);
    if (!norms && !has_eraser<Form::PER_HEAD>(launch.call))
        return products;
    multiply(products.eraser_key, stage.tiles.k, stage.tiles.k);
    if (outputs && norms)
        multiply(query_query, stage.tiles.q, stage.tiles.q);
#pragma unroll
    for (const int i : {0, 1, 6, 7})
        if (on_diagonal(i)) {
            stage.key_norm.of[fragment_row(i)] = products.eraser_key[i];
            stage.query_norm.of[fragment_row(i)] = query_query[i];
        }
    return products;
}

// The gates of 16 channels, as the sum of two fp16 matrices with a row for each channel.
class GateBlock
{
  public:
    // gate(index) is a fragment's element, to base 2.
    template <class Gate>
    DEVICE explicit GateBlock(Gate gate)
    {
        Floats scaled;
#pragma unroll
        for (int i = 0; i < 8; i++)
            scaled[i] = gate(i) * SCALE;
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
          outputs(launch.has_outputs()), erases(has_eraser<FORM>(call)),
          lag(RANK_TWO || reads_first<FORM>(call)),
          so_far(GateBlock::span([](int row, int m) { return m <= row; })),
          before(GateBlock::span([](int row, int m) { return m < row; })),
          after(GateBlock::span([](int row, int m) { return m > row; }))
    {
    }

    DEVICE Products run(const ChannelGates &transform)
    {
        products.mildest_gate = LOWEST_LOG * BLOCK;
#pragma unroll 1
        for (int index = 0; index < K / BLOCK; index++)
            take_channels(index, read_gates(index, transform));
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
            for (int i = 0; i < 8; i++) {
                const float gate =
                    transform.transformed<true>(g[i] + parameters[index * BLOCK + fragment_row(i)]);
                g[i] = fragment_column(i) < rows ? gate : 0;
            }
        }
        return GateBlock([&](int i) { return gate_log2(g[i]); });
    }

    // Also adds to the diagonals and the norms, which no gate enters.
    DEVICE Channels read_channels(int index)
    {
        Channels x;
        if (outputs)
            unpack_block(stage.tiles.q.block(index), x.q);
        unpack_block(stage.tiles.k.block(index), x.k);
        if constexpr (RANK_TWO) {
            unpack_block(stage.tiles.a.block(index), x.a);
            unpack_block(stage.tiles.b.block(index), x.b);
        }
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const float parameter = parameters[index * BLOCK + fragment_column(i)];
            RowSums &sums = row_sums[i / 2 % 2];
            if constexpr (RANK_TWO) {
                if (call.inputs[OP_KK].data)
                    expand_rate(x.k[i], x.a[i], x.b[i], parameter);
                sums.query_key += x.q[i] * x.k[i];
                sums.query_other += x.q[i] * x.b[i];
                sums.strength -= x.a[i] * x.b[i];
            } else {
                x.a[i] = x.k[i];
                sums.query_key += x.q[i] * x.k[i] * (lag ? parameter : 1);
                sums.query_other += x.q[i] * x.q[i];
                sums.strength += x.k[i] * x.k[i];
            }
        }
        return x;
    }

    DEVICE void take_channels(int index, const GateBlock &gates)
    {
        const Channels x = read_channels(index);
        Floats sums, factors, lagging;
        gates.sum(so_far, sums);
#pragma unroll
        for (int i = 0; i < 8; i++)
            lagging[i] = factors[i] = fast_exp2(sums[i]);
        if (lane_index() >= WARP - 4) { // the last row
            stage.decay[4 * index + lane_index() % 4] = {factors[2], factors[3], factors[6],
                                                         factors[7]};
            products.mildest_gate = fmaxf(products.mildest_gate,
                                          fmaxf(fmaxf(sums[2], sums[3]), fmaxf(sums[6], sums[7])));
        }
        if (lag)
            gates.decay(before, lagging);
        const Fragment q = scaled(x.q, RANK_TWO ? factors : lagging), a = scaled(x.a, lagging);
        if (outputs)
            stage.tiles.q.block(index).store(q);
        if (erases)
            stage.erasers().block(index).store(a);

        gates.decay(after, factors);
        keep(stage.written_keys().block(index), scaled(x.k, factors));
        if constexpr (RANK_TWO)
            keep(stage.tiles.b.block(index), scaled(x.b, factors));

        if (!outputs && !erases)
            return;
        if (__all_sync(ALL_LANES, largest_magnitude<8>([&](int i) { return sums[i]; }) <= REACH)) {
#pragma unroll
            for (int i = 0; i < 8; i++)
                factors[i] = fast_exp2(-sums[i]);
            add_products(q, a, x, factors,
                         [](Floats &to, const Fragment &left, const Fragment &right) {
                             multiply_transposed<T>(to, left, right);
                         });
        } else {
#pragma unroll 1
            for (int side = BLOCK / 2; side > 0; side /= 2)
                add_squares(x, gates, side);
        }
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
        add_products(scaled(x.q, factors), a, x, factors,
                     [&](Floats &to, const Fragment &left, const Fragment &right) {
                         Floats square = {};
                         multiply_transposed<T>(square, left, right);
#pragma unroll
                         for (int i = 0; i < 8; i++)
                             if (((fragment_row(i) ^ fragment_column(i)) & -side) == side)
                                 to[i] += square[i];
                     });
    }

    template <class Add>
    DEVICE void add_products(const Fragment &q, const Fragment &a, const Channels &x,
                             const Floats &factors, Add add)
    {
        const Fragment k = scaled(x.k, factors);
        if (outputs)
            add(products.query_key, q, k);
        if (erases)
            add(products.eraser_key, a, k);
        if constexpr (RANK_TWO) {
            const Fragment b = scaled(x.b, factors);
            if (outputs)
                add(products.query_b, q, b);
            add(products.eraser_b, a, b);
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

    const advance &call;
    Stage<K, FORM> &stage;
    const int rows;
    const float *parameters;
    const bool outputs, erases;
    const bool lag; // a's decay, or RWKV-6's r's, stops short of its own row
    const Fragment so_far, before, after;
    Products products;
    RowSums row_sums[2];
    RangeWatch<T> range;
};

} // namespace recurd::blockwise

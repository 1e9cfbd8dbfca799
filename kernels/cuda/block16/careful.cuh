// A careful block with a gate per channel, in the portable kernel. Those gates have been rounded
// into the tiles, so the advancing warps prepare the block again, from the inputs as they came.
// They share out its channels, and split every operand into two bf16 parts.
// bf16 cannot overflow, so this also serves fp16 inputs.
//
// The tiles have room for the rows that read the state or for those that write it, so those take
// turns. The triangles are summed in fp32, in the place of the prepared ones.
#pragma once

#include "kernels/cuda/block16/anchors.cuh"
#include "kernels/cuda/block16/inverse.cuh"
#include "kernels/cuda/block16/state.cuh"
#include "kernels/cuda/primitives/gates.cuh"

namespace recurd::blockwise
{

template <class T, int K, Form FORM>
class CarefulChannels
{
  public:
    // The block begins `done` tokens into the job.
    DEVICE CarefulChannels(const Launch &launch, const Header<K> &header, Stage<K, FORM> &stage,
                           const Roles &roles, int warp, int done)
        : launch(launch), call(launch.call), header(header), job(header.current.job), stage(stage),
          roles(roles), warp(warp), done(done)
    {
    }

    // By all the advancing warps, each with its block of V'. Leaves its block of O', before
    // `scale`.
    DEVICE void advance(State<T, K> &state, const Fragment &v, Floats &o) const
    {
        Floats values, u;
#pragma unroll
        for (int i = 0; i < 8; i++)
            values[i] = element_of<T>(v, i);
        roles.among_advancing().sync();
        prepare_readers();
        read(state, u, o);
        roles.among_advancing().sync();
        prepare_writers();
        solve(values, u, o);
        roles.among_advancing().sync();
#pragma unroll
        for (int c = 0; c < KEY_BLOCKS; c++) {
            const auto add = [&](const Floats &x, BlockAddress high, BlockAddress low) {
                add_product(state.s + 8 * c, Split(x), high.load_transposed(),
                            low.load_transposed());
            };
            state.decay_block(c, stage.decay[4 * c + lane_index() % 4]);
            if constexpr (RANK_TWO) {
                add(values, stage.tiles.g.block(c), stage.tiles.g.block(KEY_BLOCKS + c));
                add(u, stage.tiles.a.block(c), stage.tiles.b.block(c));
            } else {
                add(u, stage.tiles.g.block(c), stage.tiles.g.block(KEY_BLOCKS + c));
            }
        }
    }

  private:
    static constexpr bool RANK_TWO = FORM == Form::RANK_TWO;
    static constexpr int KEY_BLOCKS = K / BLOCK;

    enum {
        QUERY_KEY,
        QUERY_B,
        DELTA_K,
        SOLVED // N, in U = (I - N)^-1 R
    };

    // 16 channels of the block.
    struct Channels {
        Floats q, k, a, b;
        SplitGates gates;
    };

    DEVICE Channels fetch(int index) const
    {
        const int rows = job.tokens - done, channels = call.shape.key_dim - index * BLOCK;
        const auto fetch_bits = [&](op_input input, int row, int channel) {
            const advance_tensor &tensor = call.inputs[input];
            const int offset =
                launch.head_offset(input == OP_G ? OP_G : OP_Q, job.head) + index * BLOCK;
            const int64_t token = job.first_token + done + row;
            return !tensor.data || row >= rows || channel >= channels ? 0
                   : input == OP_G
                       ? load_bits(tensor, token, offset + channel)
                       : static_cast<const uint16_t *>(
                             tensor.data)[token * tensor.token_stride + offset + channel];
        };
        const auto fetch_rows = [&](op_input input, Floats &to) {
#pragma unroll
            for (int i = 0; i < 8; i++)
                to[i] = unpack<T>(fetch_bits(input, fragment_row(i), fragment_column(i))).x;
        };
        Channels x;
        Floats g;
#pragma unroll
        for (int i = 0; i < 8; i++)
            g[i] = bits_to_float(fetch_bits(OP_G, fragment_column(i), fragment_row(i)),
                                 call.inputs[OP_G].dtype);
        fetch_rows(OP_Q, x.q);
        fetch_rows(OP_K, x.k);
        fetch_rows(RANK_TWO ? OP_A : OP_K, x.a);
        const float *parameters = header.parameters + index * BLOCK;
        if (RANK_TWO && call.inputs[OP_KK].data) {
            fetch_rows(OP_KK, x.b);
#pragma unroll
            for (int i = 0; i < 8; i++)
                expand_rate(x.k[i], x.a[i], x.b[i], parameters[fragment_column(i)]);
        } else if (RANK_TWO) {
            fetch_rows(OP_B, x.b);
        } else if (call.options.gate_in_kernel) {
#pragma unroll
            for (int i = 0; i < 8; i++)
                g[i] += parameters[fragment_row(i)];
            ChannelGates(call, job.head).apply<true>(g);
        }
#pragma unroll
        for (int i = 0; i < 8; i++)
            g[i] = fragment_column(i) < rows ? gate_log2(g[i]) : 0;
        x.gates = SplitGates(g);
        return x;
    }

    // The parts of E Q go to the tiles of Q and K, and those of E A to that of the gates. Ends with
    // a barrier.
    DEVICE void prepare_readers() const
    {
        Floats triangles[SOLVED + 1] = {};
        float bonuses[2] = {}; // RWKV-6's diagonal, in this lane's two rows
#pragma unroll 1
        for (int index = warp; index < KEY_BLOCKS; index += roles.advancing) {
            const Channels x = fetch(index);
            const Spans spans = Spans::with(0);
            const WriteFactors written =
                steep_write_factors(x.gates, spans.own_anchor, rest_span());
            const ReadFactors lagging =
                steep_read_factors(x.gates, Spans::with(RANK_TWO || reads_first<FORM>(call)));
            const Reader query =
                reader(x.q, RANK_TWO ? steep_read_factors(x.gates, spans) : lagging);
            const Reader delta_key = reader(x.a, lagging);
            const Writer key = writer<false>(x.k, written);
            stage.tiles.q.block(index).store(query.state.high);
            stage.tiles.k.block(index).store(query.state.low);
            stage.tiles.g.block(index).store(delta_key.state.high);
            stage.tiles.g.block(KEY_BLOCKS + index).store(delta_key.state.low);
            add_to<true>(triangles[QUERY_KEY], query, key);
            add_to<true>(triangles[RANK_TWO ? DELTA_K : SOLVED], delta_key, key);
            if constexpr (RANK_TWO) {
                const Writer other = writer<false>(x.b, written);
                add_to<true>(triangles[QUERY_B], query, other);
                add_to<true>(triangles[SOLVED], delta_key, other);
            }
#pragma unroll
            for (int i = 0; i < 8; i++)
                bonuses[i / 2 % 2] +=
                    x.q[i] * x.k[i] * header.parameters[index * BLOCK + fragment_column(i)];
        }
        for (float &bonus : bonuses)
            bonus = lane_sum<1, 4>(bonus);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            if (reads_first<FORM>(call) && fragment_column(i) == fragment_row(i))
                triangles[QUERY_KEY][i] = bonuses[i / 2 % 2];
            if (!RANK_TWO)
                triangles[SOLVED][i] *= -stage.erase.down(i) * stage.write.across(i);
        }
        sum_in_turn(triangles);
    }

    // This lane's element i of a triangle.
    DEVICE float &entry(int which, int i) const
    {
        static_assert(sizeof stage.inverse + sizeof stage.query_key + sizeof stage.query_b +
                          sizeof stage.delta_k >=
                      (RANK_TWO ? SOLVED : 1) * BLOCK * BLOCK * sizeof(float));
        return which == SOLVED ? stage.triangle[fragment_row(i)][fragment_column(i)]
                               : reinterpret_cast<float *>(
                                     &stage.inverse)[(8 * which + i) * WARP + lane_index()];
    }

    // Of the warps' shares, so that the sums have one order.
    DEVICE void sum_in_turn(const Floats (&triangles)[SOLVED + 1]) const
    {
#pragma unroll 1
        for (int turn = 0; turn < min(roles.advancing, KEY_BLOCKS); turn++) {
            if (turn == warp)
#pragma unroll
                for (int which = 0; which <= SOLVED; which += RANK_TWO ? 1 : SOLVED)
#pragma unroll
                    for (int i = 0; i < 8; i++) {
                        const bool counts =
                            fragment_column(i) + (which >= DELTA_K) <= fragment_row(i);
                        entry(which, i) =
                            (turn ? entry(which, i) : 0) + (counts ? triangles[which][i] : 0);
                    }
            roles.among_advancing().sync();
        }
    }

    // Both parts of D K go to the tile of the gates, and those of D B to the tiles of A and B.
    DEVICE void prepare_writers() const
    {
#pragma unroll 1
        for (int index = warp; index < KEY_BLOCKS; index += roles.advancing) {
            const Channels x = fetch(index);
            Floats factors;
            x.gates.sum(rest_span(), factors);
            powers_of(factors, factors);
            const Split key = split_products(x.k, factors);
            stage.tiles.g.block(index).store(key.high);
            stage.tiles.g.block(KEY_BLOCKS + index).store(key.low);
            if constexpr (RANK_TWO) {
                const Split other = split_products(x.b, factors);
                stage.tiles.a.block(index).store(other.high);
                stage.tiles.b.block(index).store(other.low);
            }
        }
    }

    // sums += x y', given the two parts of y.
    DEVICE static void add_product(float *sums, const Split &x, const Fragment &high,
                                   const Fragment &low)
    {
        multiply_transposed<bf16>(sums, x.low, high);
        multiply_transposed<bf16>(sums, x.high, low);
        multiply_transposed<bf16>(sums, x.high, high);
    }

    // ((E A) S)' and ((E Q) S)'.
    DEVICE void read(const State<T, K> &state, Floats &along_key, Floats &o) const
    {
#pragma unroll
        for (int i = 0; i < 8; i++)
            along_key[i] = o[i] = 0;
#pragma unroll
        for (int c = 0; c < KEY_BLOCKS; c++) {
            const Split s(state.s + 8 * c);
            add_product(along_key, s, stage.tiles.g.right_operand(c),
                        stage.tiles.g.right_operand(KEY_BLOCKS + c));
            add_product(o, s, stage.tiles.q.right_operand(c), stage.tiles.k.right_operand(c));
        }
    }

    // Turns ((E A) S)' into U', each row times what it writes with, and finishes O'.
    DEVICE void solve(const Floats &values, Floats &u, Floats &o) const
    {
        const auto add = [&](Floats &sums, const Floats &x, int which) {
            Floats entries;
#pragma unroll
            for (int i = 0; i < 8; i++)
                entries[i] = entry(which, i);
            const Split triangle(entries);
            add_product(sums, Split(x), triangle.high, triangle.low);
        };
        if constexpr (RANK_TWO) {
            add(u, values, DELTA_K);
            substitute(stage.triangle, u);
            add(o, values, QUERY_KEY);
            add(o, u, QUERY_B);
        } else {
#pragma unroll
            for (int i = 0; i < 8; i++)
                u[i] = call.delta ? values[i] - stage.erase.across(i) * u[i] : values[i];
            if (call.delta)
                substitute(stage.triangle, u);
#pragma unroll
            for (int i = 0; i < 8; i++)
                u[i] *= stage.write.across(i);
            add(o, u, QUERY_KEY);
#pragma unroll
            for (int i = 0; i < 8; i++)
                o[i] *= stage.query.across(i);
        }
    }

    const Launch &launch;
    const Call &call;
    const Header<K> &header;
    const Job &job;
    Stage<K, FORM> &stage;
    const Roles &roles;
    const int warp;
    const int done;
};

} // namespace recurd::blockwise

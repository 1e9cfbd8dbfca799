// A block of 16 rows with a gate per head, to nearly the accuracy of fp32, for inputs on which
// 16-bit operands would lose too much (margins.cuh) or overflow.
//
// With G the running sum of the gates from the block's start, and w_j what row j writes with:
//
//   u_i = v_i - e^(G_i) S'k_i - sum over j < i  of e^(G_i - G_j) w_j (k_i.k_j) u_j
//   o_i =       e^(G_i) S'q_i + sum over j <= i of e^(G_i - G_j) w_j (q_i.k_j) u_j
//   S   = e^(G_15) S + sum over j of e^(G_15 - G_j) w_j k_j u_j'
//
// Q and K are exact as they came, so the products stay on the tensor cores, with every other
// operand split into a high and a low part. Only the first sum, which feeds on itself, is a
// substitution in fp32.
#pragma once

#include "kernels/cuda/primitives/fragment_state.cuh"

namespace recurd
{

// Of one row. The scales are the factors of an L2 norm, or 1.
struct RowFactors {
    float log; // G, to base 2
    float key_scale;
    float query_scale;
    float weight; // beta times key_scale
};

// What finds u and S. Lane c of a quad has four rows of U', and finds their numbers at [c].
struct StateCoefficients {
    float4 early[BLOCK / 2][4]; // on u_j, for j below 8
    float2 late[BLOCK / 2][4];  // for the other j, which reach only a lane's last two rows
    float4 key_read[4];         // on S'k
    float4 query_read[4];       // on S'q
    float4 write[4];            // on u, in the update
    float decay;                // e^(G_15)
};

// The coefficients of u_j in o_i, as each lane's part of two bf16 blocks. bf16 cannot overflow.
struct OutputCoefficients {
    uint4 high[WARP], low[WARP];
};

template <class T>
struct SplitBlock {
    Fragment high, low;

    // Of `factor` times eight numbers.
    DEVICE explicit SplitBlock(const float *x, float factor = 1)
        : high(pack_block<T>([&](int e) { return x[e] * factor; })),
          low(pack_block<T>([&](int e) { return x[e] * factor - element_of<T>(high, e); }))
    {
    }
};

// `Rows` has keys(c) and queries(c), the addresses of the block's channels 16 c to 16 c + 15, and
// factors(row).
template <class T, int K, class Rows>
class CarefulBlock
{
  public:
    DEVICE CarefulBlock(const Rows &rows, StateCoefficients &in_u, OutputCoefficients &in_o,
                        bool has_delta, bool has_outputs)
        : rows(rows), in_u(in_u), in_o(in_o), has_delta(has_delta), has_outputs(has_outputs)
    {
    }

    // One warp calls this, and a barrier must follow.
    DEVICE void find_coefficients() const
    {
        float kk[8] = {}, qk[8] = {};
#pragma unroll
        for (int c = 0; c < K / BLOCK; c++) {
            const Fragment k = rows.keys(c).load();
            multiply_transposed<T>(kk, k, k);
            if (has_outputs)
                multiply_transposed<T>(qk, rows.queries(c).load(), k);
        }

        // In kk a fragment's row is j and its column is i; in qk it is the other way round.
#pragma unroll
        for (int e = 0; e < 8; e++) {
            const RowFactors down = rows.factors(fragment_row(e)),
                             across = rows.factors(fragment_column(e));
            const bool above = fragment_row(e) < fragment_column(e);
            const float decay = fast_exp2(above ? across.log - down.log : down.log - across.log);
            kk[e] = above ? -across.key_scale * decay * down.weight * kk[e] : 0;
            qk[e] = above ? 0 : down.query_scale * decay * across.weight * qk[e];
        }
        const int lane = lane_index();
        in_u.early[lane / 4][lane % 4] = {kk[0], kk[1], kk[4], kk[5]};
        in_u.late[lane / 4][lane % 4] = {kk[6], kk[7]};
        const SplitBlock<bf16> split(qk);
        in_o.high[lane] = reinterpret_cast<const uint4 &>(split.high);
        in_o.low[lane] = reinterpret_cast<const uint4 &>(split.low);

        const int row = lane % BLOCK, place = row % 8 / 2 * 4 + row % 2 + row / 8 * 2;
        const RowFactors own = rows.factors(row);
        const float total = rows.factors(BLOCK - 1).log, decay = fast_exp2(own.log);
        if (lane < BLOCK) {
            (&in_u.key_read[0].x)[place] = has_delta ? decay * own.key_scale : 0;
            (&in_u.query_read[0].x)[place] = decay * own.query_scale;
            (&in_u.write[0].x)[place] = fast_exp2(total - own.log) * own.weight;
        }
        if (lane == BLOCK - 1)
            in_u.decay = decay;
    }

    // Advances a warp's state, given its block of V'. Leaves its block of O', before `scale`.
    DEVICE void advance(FragmentState<T, K> &state, const Fragment &v, float (&o)[8]) const
    {
        float u[8];
        solve(state, v, u, o);
        if (has_outputs) {
            const uint4 high = in_o.high[lane_index()], low = in_o.low[lane_index()];
            const SplitBlock<bf16> split(u);
            multiply_transposed<bf16>(o, split.low, {high.x, high.y, high.z, high.w});
            multiply_transposed<bf16>(o, split.high, {low.x, low.y, low.z, low.w});
            multiply_transposed<bf16>(o, split.high, {high.x, high.y, high.z, high.w});
        }
        write(state, u);
    }

    // The first half of that: U', and the part of O' that comes from the state.
    DEVICE void solve(const FragmentState<T, K> &state, const Fragment &v, float (&u)[8],
                      float (&o)[8]) const
    {
        const int c = lane_index() % 4;
        const float4 key_read = in_u.key_read[c], query_read = in_u.query_read[c];
        read(state, u, o);
#pragma unroll
        for (int e = 0; e < 8; e++) {
            u[e] = element_of<T>(v, e) - of_column(key_read, e) * u[e];
            o[e] *= of_column(query_read, e);
        }
        if (has_delta)
            substitute(u);
    }

    // The second half: the update.
    DEVICE void write(FragmentState<T, K> &state, const float (&u)[8]) const
    {
        const float4 writes = in_u.write[lane_index() % 4];
        add_product(
            state, in_u.decay, [&](int e) { return u[e] * of_column(writes, e); },
            [&](int c) { return rows.keys(c); });
    }

    // sums = decay sums + x Y, where x(e) gives a block's elements and y(c) the blocks of Y.
    template <class X, class Y>
    DEVICE static void add_product(FragmentState<T, K> &sums, float decay, X x, Y y)
    {
        const float block[] = {x(0), x(1), x(2), x(3), x(4), x(5), x(6), x(7)};
        const Range range(largest_magnitude<8>([&](int e) { return block[e]; }));
        const SplitBlock<T> split(block, range.down);
        sums.scale(decay * range.down);
#pragma unroll
        for (int c = 0; c < K / BLOCK; c++) {
            const Fragment columns = y(c).load_transposed();
            multiply_transposed<T>(sums.s + 8 * c, split.low, columns);
            multiply_transposed<T>(sums.s + 8 * c, split.high, columns);
        }
        if constexpr (IS_HALF<T>)
            sums.scale(range.up);
    }

  private:
    // For a fragment's element `e`.
    DEVICE static float of_column(const float4 &numbers, int e)
    {
        return (&numbers.x)[e % 2 + e / 4 * 2];
    }

    // A power of two that brings the warp's numbers into the range of T, and its inverse.
    struct Range {
        float down = 1, up = 1;

        // `size` is the largest magnitude in this lane.
        DEVICE explicit Range(float size)
        {
            if constexpr (IS_HALF<T>) {
                constexpr int BIAS = 127, LARGEST_EXPONENT = 14;
                const int exponent = __reduce_max_sync(ALL_LANES, __float_as_uint(size)) >> 23;
                const int excess = min(max(exponent - BIAS - LARGEST_EXPONENT, 0), BIAS - 1);
                down = __int_as_float((BIAS - excess) << 23);
                up = __int_as_float((BIAS + excess) << 23);
            }
        }
    };

    // (K S)' and (Q S)'. An error in the second is not fed back, so the high part is enough there.
    DEVICE void read(const FragmentState<T, K> &state, float (&ks)[8], float (&qs)[8]) const
    {
        const Range range(state.size());
        float high[8] = {}, low[8] = {}, along_q[8] = {};
#pragma unroll
        for (int c = 0; c < K / BLOCK; c++) {
            const SplitBlock<T> s(state.s + 8 * c, range.down);
            if (has_delta) {
                const Fragment k = rows.keys(c).load();
                multiply_transposed<T>(high, s.high, k);
                multiply_transposed<T>(low, s.low, k);
            }
            if (has_outputs)
                multiply_transposed<T>(along_q, s.high, rows.queries(c).load());
        }
#pragma unroll
        for (int e = 0; e < 8; e++) {
            ks[e] = (high[e] + low[e]) * range.up;
            qs[e] = along_q[e] * range.up;
        }
    }

    // Row j's u is final once all earlier rows have been added to it.
    DEVICE void substitute(float (&u)[8]) const
    {
        const int c = lane_index() % 4;
#pragma unroll
        for (int j = 0; j + 1 < BLOCK; j++) {
            const int holder = lane_index() - c + j % 8 / 2, first = j % 2 + j / 8 * 4;
            const float final_u[] = {__shfl_sync(ALL_LANES, u[first], holder),
                                     __shfl_sync(ALL_LANES, u[first + 2], holder)};
            const float2 late = j < 8 ? float2{} : in_u.late[j % 8][c];
            const float4 own = j < 8 ? in_u.early[j % 8][c] : float4{0, 0, late.x, late.y};
#pragma unroll
            for (int e = j / 8 * 4; e < 8; e++)
                u[e] = fmaf(of_column(own, e), final_u[e / 2 % 2], u[e]);
        }
    }

    const Rows rows;
    StateCoefficients &in_u;
    OutputCoefficients &in_o;
    const bool has_delta, has_outputs;
};

} // namespace recurd

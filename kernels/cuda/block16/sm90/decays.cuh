// The factors that a block's gates put on its rows, for 16 channels.
//
// The decay between rows j < i sits inside their dot product, so it is split into a factor for
// each, around an *anchor*. bf16 has the range for factors of up to 2^108:
//
//   the gates of a channel add up to   anchor
//   at most 108 bits                   the block's start, so that row i's factor is E itself
//   more: they are *steep*             row 3 for j < 8, and row 11 for the other j
//
// In the second case no j is more than four gates from its anchor, and the triangles take a gate
// below -25 bits as -25, which changes nothing that fp32 could show. E, D and e are always exact.
//
// Every factor is 2 to a sum of gates. The sums are a product with a *span*, a matrix of ones and
// zeros, so they never come from a difference, and arrive in the layout of the rows that they
// scale.
#pragma once

#include "kernels/cuda/block16/sm90/stage.cuh"
#include "kernels/cuda/primitives/gates.cuh"

namespace recurd::channels
{

constexpr float REACH = 108;

// A warp calls this, once for the thread block.
template <class C>
DEVICE void make_spans(Shared<C> &shared)
{
    // The gates after row `from` and up to row `to`, or the negatives of those the other way round.
    const auto make = [](RightOperand &span, auto from, auto to) {
        const Fragment block = pack_block<bf16>([&](int i) {
            const int row = fragment_row(i), m = fragment_column(i);
            return float((m <= to(row)) - (m <= from(row)));
        });
        span.store({block.pairs[0], block.pairs[2], block.pairs[1], block.pairs[3]});
    };
#pragma unroll
    for (int lag = 0; lag < (C::DELTA ? 1 : 2); lag++) {
        const auto own = [&](int row) { return row - lag; };
        make(
            shared.spans[lag].so_far, [](int) { return -1; }, own);
        make(
            shared.spans[lag].own_anchor, [](int row) { return row < 8 ? 3 : 11; }, own);
        make(
            shared.spans[lag].early_anchor, [](int) { return 3; }, own);
    }
    make(
        shared.rest_span, [](int row) { return row; }, [](int) { return BLOCK - 1; });
}

// Gates to base 2, as the sum of two bf16 blocks with a row for each channel.
class GateBlock
{
  public:
    GateBlock() = default;

    DEVICE explicit GateBlock(const Floats &gates)
    {
        const auto bits = [&](int i) { return __float_as_uint(gates[i]); };
#pragma unroll
        for (int i = 0; i < 4; i++)
            high.pairs[i] = __byte_perm(bits(2 * i), bits(2 * i + 1), 0x7632);
        low =
            pack_block<bf16>([&](int i) { return gates[i] - __uint_as_float(bits(i) & ~0xffff); });
    }

    // As the triangles take steep gates.
    DEVICE GateBlock limited() const
    {
        const auto at_least = [](uint32_t pair, float least) {
            asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(pack<bf16>(least, least)));
            return pair;
        };
        GateBlock result;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            result.high.pairs[i] = at_least(high.pairs[i], -25);
            result.low.pairs[i] = at_least(low.pairs[i], -1);
        }
        return result;
    }

    DEVICE void sum(const Fragment &span, Floats &sums) const
    {
#pragma unroll
        for (float &x : sums)
            x = 0;
        multiply_transposed<bf16>(sums, span, low);
        multiply_transposed<bf16>(sums, span, high);
    }

  private:
    Fragment high, low;
};

// For rows that read: Q or the delta keys.
struct ReadFactors {
    Floats state;       // E
    Floats early, late; // in the triangles' columns 0 to 7, and 8 to 15
};

// For rows that are written: K or B.
struct WriteFactors {
    Floats anchored;
    Floats state; // D, or with mild gates what turns the anchored rows into those times D
};

DEVICE void powers_of(const Floats &sums, Floats &powers, float sign = 1)
{
#pragma unroll
    for (int i = 0; i < 8; i++)
        powers[i] = fast_exp2(sign * sums[i]);
}

DEVICE ReadFactors mild_read_factors(const Floats &sums)
{
    ReadFactors factors;
    powers_of(sums, factors.state);
#pragma unroll
    for (int i = 0; i < 8; i++)
        factors.early[i] = factors.late[i] = factors.state[i];
    return factors;
}

// `sums` are those so far, by the same spans.
DEVICE ReadFactors steep_read_factors(const GateBlock &gates, const Floats &sums,
                                      const Fragment &own_anchor, const Fragment &early_anchor)
{
    ReadFactors factors;
    Floats own, early;
    gates.limited().sum(own_anchor, own);
    gates.limited().sum(early_anchor, early);
    powers_of(sums, factors.state);
    powers_of(own, factors.late);
#pragma unroll
    for (int i = 0; i < 8; i++)
        factors.early[i] = i & 2 ? fast_exp2(early[i]) : factors.late[i];
    return factors;
}

DEVICE WriteFactors steep_write_factors(const GateBlock &gates, const Fragment &own_anchor,
                                        const Fragment &rest)
{
    WriteFactors factors;
    Floats sums;
    gates.limited().sum(own_anchor, sums);
    powers_of(sums, factors.anchored, -1);
    gates.sum(rest, sums);
    powers_of(sums, factors.state);
    return factors;
}

// Turns the inputs of a block's gates into logarithms to base 2.
class GateTransform
{
  public:
    DEVICE GateTransform(const op_options &options, float rate)
    {
        slope = -float(M_LOG2E) * rate;
        unit = __fdividef(float(M_LN2), fmaxf(options.lower_bound, -1e30f));
    }

    // These take a lane's elements of a block with a row for each channel.

    DEVICE static void plain(Floats &g)
    {
#pragma unroll
        for (float &x : g)
            x = limited(float(M_LOG2E) * x);
    }

    // `biases` are those of the block's channels.
    DEVICE void bounded(Floats &g, const float *biases) const
    {
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const float odds = fast_exp2(fmaf(g[i], slope, slope * biases[fragment_row(i)]));
            asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(g[i]) : "f"(fmaf(odds, unit, unit)));
        }
    }

    DEVICE void unbounded(Floats &g, const float *biases) const
    {
#pragma unroll
        for (int i = 0; i < 8; i++)
            g[i] = limited(slope * fast_softplus(g[i] + biases[fragment_row(i)]));
    }

  private:
    DEVICE static float limited(float log)
    {
        asm("max.NaN.f32 %0, %0, %1;" : "+f"(log) : "f"(LOWEST_LOG));
        return log;
    }

    float slope, unit;
};

} // namespace recurd::channels

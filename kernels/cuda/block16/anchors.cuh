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
// fp16 has the range for 6 bits only. Beyond them its triangles take bf16 operands, in two parts.
//
// Every factor is 2 to a sum of gates. The sums are a product with a *span*, a matrix of ones and
// zeros, so they never come from a difference, and arrive in the layout of the rows that they
// scale.
#pragma once

#include "kernels/cuda/block16/block.cuh"
#include "kernels/cuda/primitives/split_block.cuh"

namespace recurd::blockwise
{

template <class T>
constexpr float ANCHOR_REACH = IS_HALF<T> ? 6 : 108;

// For each row, the gates after row from(row) and up to row to(row); or the negatives of those the
// other way round.
template <class From, class To>
DEVICE Fragment span_between(From from, To to)
{
    return pack_block<bf16>([&](int i) {
        const int row = fragment_row(i), m = fragment_column(i);
        return float((m <= to(row)) - (m <= from(row)));
    });
}

// In shared memory, since finding a span anew takes longer than reading it.
class StoredSpan
{
  public:
    DEVICE void store(const Fragment &span)
    {
        parts[lane_index()] = {span.pairs[0], span.pairs[1], span.pairs[2], span.pairs[3]};
    }

    DEVICE Fragment load() const
    {
        const uint4 own = parts[lane_index()];
        return {own.x, own.y, own.z, own.w};
    }

  private:
    uint4 parts[WARP];
};

// The spans that lead up to a row.
struct SpansToRow {
    StoredSpan so_far, own_anchor, early_anchor;
};

template <int LAGS>
struct Spans {
    SpansToRow by_lag[LAGS]; // with a lag of 1 they stop short of the row's own gate
    StoredSpan rest;         // after the row

    // By one warp.
    DEVICE void make()
    {
#pragma unroll
        for (int lag = 0; lag < LAGS; lag++) {
            const auto own = [&](int row) { return row - lag; };
            by_lag[lag].so_far.store(span_between([](int) { return -1; }, own));
            by_lag[lag].own_anchor.store(
                span_between([](int row) { return row < 8 ? 3 : 11; }, own));
            by_lag[lag].early_anchor.store(span_between([](int) { return 3; }, own));
        }
        rest.store(span_between([](int row) { return row; }, [](int) { return BLOCK - 1; }));
    }
};

// Gates to base 2, as the sum of two bf16 blocks with a row for each channel.
class SplitGates
{
  public:
    SplitGates() = default;

    DEVICE explicit SplitGates(const Floats &gates)
    {
        const auto bits = [&](int i) { return __float_as_uint(gates[i]); };
#pragma unroll
        for (int i = 0; i < 4; i++)
            high.pairs[i] = __byte_perm(bits(2 * i), bits(2 * i + 1), 0x7632);
        low =
            pack_block<bf16>([&](int i) { return gates[i] - __uint_as_float(bits(i) & ~0xffff); });
    }

    // As the triangles take steep gates.
    DEVICE SplitGates limited() const
    {
        const auto at_least = [](uint32_t pair, float least) {
            asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(pack<bf16>(least, least)));
            return pair;
        };
        SplitGates result;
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

DEVICE ReadFactors steep_read_factors(const SplitGates &gates, const SpansToRow &spans)
{
    ReadFactors factors;
    Floats sums, own, early;
    gates.sum(spans.so_far.load(), sums);
    gates.limited().sum(spans.own_anchor.load(), own);
    gates.limited().sum(spans.early_anchor.load(), early);
    powers_of(sums, factors.state);
    powers_of(own, factors.late);
#pragma unroll
    for (int i = 0; i < 8; i++)
        factors.early[i] = i & 2 ? fast_exp2(early[i]) : factors.late[i];
    return factors;
}

DEVICE WriteFactors steep_write_factors(const SplitGates &gates, const Fragment &own_anchor,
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

// Rows times their factors.
struct Reader {
    Floats state, early, late;

    DEVICE Reader(const Floats &x, const ReadFactors &factors)
    {
#pragma unroll
        for (int i = 0; i < 8; i++) {
            state[i] = x[i] * factors.state[i];
            early[i] = x[i] * factors.early[i];
            late[i] = x[i] * factors.late[i];
        }
    }
};

struct Writer {
    Floats anchored, state;

    DEVICE Writer(const Floats &x, const WriteFactors &factors, bool mild)
    {
#pragma unroll
        for (int i = 0; i < 8; i++) {
            anchored[i] = x[i] * factors.anchored[i];
            state[i] = (mild ? anchored[i] : x[i]) * factors.state[i];
        }
    }
};

// Adds these channels to a triangle, with operands of type T that may be SPLIT in two parts.
template <class T, bool SPLIT>
DEVICE void add_to(Floats &sums, const Reader &left, const Writer &right)
{
    const SplitBlock<T> early(left.early), late(left.late), columns(right.anchored);
    const auto add = [&](const Fragment &early, const Fragment &late, const Fragment &columns) {
        multiply_narrow<T>(sums, early, columns.pairs[0], columns.pairs[2]);
        multiply_narrow<T>(sums + 4, late, columns.pairs[1], columns.pairs[3]);
    };
    if (SPLIT) {
        add(early.low, late.low, columns.high);
        add(early.high, late.high, columns.low);
    }
    add(early.high, late.high, columns.high);
}

} // namespace recurd::blockwise

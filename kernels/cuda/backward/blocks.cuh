// The backward pass on the tensor cores, for every operator. It takes a *block* of 16 rows and a
// *part* of 16 channels at a time. Operands are bf16, which has the range that gradients need.
//
// With the rows of a block as those of Q, A, B, V and E, and G the running sum of the gates:
//
//   Q~ = e^G Q,   A~ = e^G A,   B^ = e^(G_15 - G) B                                prepare.cu
//   P_ij = sum over channels of q_i b_j e^(G_i - G_j), for j <= i
//   T = (I - N)^-1, where N is the same of a_i and b_j, for j < i
//
//   E  = T (V + A~ S)             S  = e^(G_15) S + B^' E                          scan.cu
//   dE = T' (P' dO + B^ dS)       dS = e^(G_15) dS + Q~' dO + A~' dE
//
//   dQ~ = dO S',   dA~ = dE S',   dB^ = E dS',   dP = dO E',   dN = dE E'          chunks.cu
//
// An early read has G_(i-1) for G_i, and only j < i. RWKV-6's bonus is P_ii = q_i . u b_i.
//
// The decay between two rows is inside a sum over channels, so it is split at an *anchor* into a
// factor for each row. A *level* is a set of pairs with their anchors. If a part's gates are mild,
// one level takes all pairs, anchored at the block's middle. Otherwise each level takes the pairs
// between the halves of every 16, 8, 4 or 2 rows, so that no factor exceeds 1. The logarithms of a
// level's factors are a product M g, where M is a *span* of ones and zeros, and so the gates'
// gradient is a product with M'.
#pragma once

#include "kernels/cuda/backward/tile.cuh"
#include "kernels/cuda/primitives/gates.cuh"

namespace recurd::gradients
{

// A part's channels are ordered so that a lane's four columns of a fragment are one quad.
DEVICE int channel_of_column(int column)
{
    return column % 8 * 2 + column / 8;
}

// The first channel of the lane's quad.
DEVICE int own_channel_in(int part)
{
    return part * BLOCK + lane_index() % 4 * 4;
}

// Element `index` of the fragment whose two rows are these quads.
DEVICE float element_of_quads(const quad &upper, const quad &lower, int index)
{
    return (index & 2 ? lower : upper).at[index % 2 * 2 + index / 4];
}

// What the scans need of one block and head. Its offsets are in bytes. A forward scan stops at Q~.
struct Record {
    int parts;
    bool delta;

    static constexpr int TILE = sizeof(Tile), T = 0, P = TILE;
    static constexpr int DECAYS =
        2 * TILE; // e^(G_15): of each part, a float4 for each lane of four

    HOST_DEVICE constexpr int b() const
    {
        return DECAYS + parts * BLOCK * int(sizeof(float));
    }

    HOST_DEVICE constexpr int a() const
    {
        return b() + parts * TILE;
    }

    HOST_DEVICE constexpr int q() const
    {
        return a() + (delta ? parts * TILE : 0);
    }

    HOST_DEVICE constexpr int bytes() const
    {
        return q() + parts * TILE;
    }

    DEVICE char *find(const Pass &pass, int chunk, int head, int block) const
    {
        return pass.records +
               ((int64_t(chunk) * pass.call.shape.value_heads + head) * CHUNK_BLOCKS + block) *
                   bytes();
    }
};

template <class Item>
DEVICE Item *items_at(char *record, int offset)
{
    return reinterpret_cast<Item *>(record + offset);
}

// ENDS is no level of pairs: it has the factors of Q~, A~ and B^.
enum Level {
    ENDS,
    MILD,
    HALVES_OF_16,
    DIAGONAL = HALVES_OF_16 + 4,
    LEVELS
};

enum Side {
    QUERY,
    DELTA_KEY,
    WRITE_KEY,
    SIDES
};

struct alignas(16) LaneFragment : Fragment {
};

// Of one level. Each matrix also comes transposed.
struct Spans {
    LaneFragment of_side[SIDES][2][WARP];
    LaneFragment pairs[WRITE_KEY][2][WARP]; // masks of the level's entries in P and N

    DEVICE Fragment span(int side, bool flipped) const
    {
        return LaneFragment(of_side[side][flipped][lane_index()]);
    }

    DEVICE Fragment mask(int side, bool flipped) const
    {
        return LaneFragment(pairs[side][flipped][lane_index()]);
    }
};

// A block to about 16 bits, as two operands.
struct Split {
    Fragment high, low;

    DEVICE explicit Split(const float (&x)[8])
        : high(pack_floats<bf16>(x)),
          low(pack_block<bf16>([&](int i) { return x[i] - element_of<bf16>(high, i); }))
    {
    }
};

// Calls take(level, factors) for each level of pairs that a part needs. logs(level, side, x) finds
// the base-2 logarithms of a side's factors.
template <bool DELTA, class Logs, class Take>
DEVICE void for_each_level(Logs logs, Take take)
{
    constexpr float MILDEST = 60; // so that gates down to -5 are mild, and far from any overflow
#pragma unroll 1
    for (int level = MILD; level < LEVELS; level++) {
        float factors[SIDES][8] = {};
        float largest = 0;
#pragma unroll
        for (int side = 0; side < SIDES; side++)
            if (DELTA || side != DELTA_KEY) {
                logs(level, side, factors[side]);
#pragma unroll
                for (float &x : factors[side]) {
                    largest = fmaxf(largest, fabsf(x));
                    x = fast_exp2(x);
                }
            }
        if (level == MILD && __any_sync(ALL_LANES, largest > MILDEST))
            continue;
        take(level, factors);
        if (level == MILD)
            break;
    }
}

// A lane's two rows of a block, and its quad of a part, on their way from memory. A warp widens
// them before it fetches the next ones, or it would wait for those too.
class LaneTerms
{
  public:
    DEVICE LaneTerms(const backward_call &call, piece chunk, int block, int head, int part)
    {
        const int key_head = head / call.group, channel = own_channel_in(part);
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const int row = block * BLOCK + fragment_row(2 * i);
            rows[i] = chunk.first + row;
            stored[i] = {};
        }
        if (call.plain)
#pragma unroll
            for (int i = 0; i < 2; i++) {
                if (rows[i] < chunk.first + chunk.count)
                    stored[i] = fetch_terms(&call, true, rows[i], head, key_head, channel);
            }
        else
#pragma unroll
            for (int i = 0; i < 2; i++)
                if (rows[i] < chunk.first + chunk.count)
                    stored[i] = fetch_terms(&call, false, rows[i], head, key_head, channel);
    }

    DEVICE terms widen(const backward_call &call, int i) const
    {
        return call.plain ? widen_terms(&call, true, rows[i], &stored[i])
                          : widen_terms(&call, false, rows[i], &stored[i]);
    }

  private:
    int rows[2];
    stored_terms stored[2];
};

} // namespace recurd::gradients

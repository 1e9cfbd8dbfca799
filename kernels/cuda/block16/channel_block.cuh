// A prepared block with a gate per channel, as both kernels of this folder hand it to their
// advancing warps. stage.cuh has the formulas.
#pragma once

#include "kernels/cuda/block16/operands.cuh"

namespace recurd::blockwise
{

// The rows of a block, as loaded and then as prepared. Only a careful block has the low parts.
enum class Part {
    Q,
    K,
    A,
    B,
    EQ,
    EA,
    DK,
    DB,
    EA_LOW,
    DK_LOW,
    DB_LOW
};

// Of a block, all but its rows. The blocks that its functions take are transposed, like the state.
template <int K, bool RANK_TWO>
struct ChannelNotes {
    PerRow beta; // as loaded

    float4 decay[K / 4];        // e: entry 4 i + c has the channels that lane c holds of block i
    PerRow erase, query, write; // KDA's factors on (E A) S, on O and on U
    PreparedTriangles<RANK_TWO ? 3 : 1> triangles;

    DEVICE float decay_of(int channel) const
    {
        return (&decay[channel / BLOCK * 4 + channel % 8 / 2].x)[channel % 2 + (channel & 8) / 4];
    }

    // U, each row times what it writes with, from (E A) S and V.
    template <class C, bool CAREFUL>
    DEVICE void solve(const float *along_key, const Fragment &v, Floats &u) const
    {
        using T = typename C::Element;
#pragma unroll
        for (int i = 0; i < 8; i++)
            u[i] = C::DELTA ? element_of<T>(v, i) - erase.across(i) * along_key[i] : along_key[i];
        if constexpr (RANK_TWO)
            triangles.template add_product<CAREFUL>(u, values_operand<T, CAREFUL>(v), DELTA_K);
        triangles.template solve<T, CAREFUL>(u);
#pragma unroll
        for (int i = 0; i < 8; i++)
            u[i] *= C::DELTA ? write.across(i) : 1;
    }

    // Turns (E Q) S into O, but for output_factor().
    template <class C, bool CAREFUL>
    DEVICE void add_own_rows(float *o, const Fragment &v, const Floats &u) const
    {
        using T = typename C::Element;
        if constexpr (!C::DELTA)
            triangles.template add_product<CAREFUL>(o, values_operand<T, CAREFUL>(v), QUERY_KEY);
        if constexpr (C::SOLVES)
            triangles.template add_product<CAREFUL>(o, Computed<T, CAREFUL>(u),
                                                    C::DELTA ? QUERY_KEY : QUERY_B);
    }

    // For a lane's element i.
    template <class C>
    DEVICE float output_factor(const op_options &options, int i) const
    {
        return C::DELTA ? query.across(i) : options.scale;
    }
};

} // namespace recurd::blockwise

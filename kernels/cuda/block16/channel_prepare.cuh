// Preparing a block with a gate per channel, by one warp: its rows, its triangles and its inverse.
#pragma once

#include "kernels/cuda/block16/channel_pass.cuh"
#include "kernels/cuda/primitives/margins.cuh"

namespace recurd::blockwise
{

// Whether a block needs care shows only after a pass has rewritten its rows, so a plain pass that
// fails is followed by a second load and a careful pass. A warp that has met such a block takes its
// next few carefully at once. That makes their bits depend on earlier blocks, so a deterministic
// launch never does so.
class CareGuess
{
  public:
    DEVICE bool expects_care() const
    {
        return blocks_left > 0;
    }

    // After a careful pass.
    DEVICE void note(const Launch &launch, bool needed_care)
    {
        const bool renews = needed_care || blocks_left == 0;
        blocks_left = launch.deterministic ? 0 : renews ? PATIENCE : blocks_left - 1;
    }

  private:
    static constexpr int PATIENCE =
        4; // blocks; with 32, keys that are only near the limit took longer

    int blocks_left = 0;
};

template <class Place, bool CAREFUL>
class ChannelPreparation
{
  public:
    DEVICE explicit ChannelPreparation(const Place &place)
        : pass(place), notes(place.notes), options(place.call.options)
    {
    }

    // Returns whether the block needs care.
    DEVICE bool run()
    {
        pass.run();
        bool sound = true;
        if constexpr (C::SOLVES)
            sound = solve();
        else
            store_triangles();
        constexpr bool MAY_FAIL = C::SOLVES || IS_HALF<typename C::Element>;
        return MAY_FAIL && !__all_sync(ALL_LANES, sound && !pass.range.overflowed());
    }

  private:
    using C = typename Place::Case;
    using Pass = ChannelPass<Place, CAREFUL>;

    // Stores the triangles and the inverse. Returns whether plain operands are exact enough.
    DEVICE bool solve()
    {
        const float strength = scale_rows();
        __syncwarp();
        store_triangles();
        const InverseRow inverse =
            invert(C::RANK_TWO ? pass.triangles.delta_b : pass.triangles.delta_k);
        Margins margins;
        margins.add_token(strength, mildest_gate() / BLOCK);
        margins.add_squares(strength, inverse.squares());
        notes.triangles.template store_inverse<CAREFUL>(inverse, pass.range);
        return margins.hold();
    }

    // From the products of the delta keys.
    DEVICE InverseRow invert(const Floats &products) const
    {
        const auto entry = [&](int i) {
            const float x = C::RANK_TWO
                                ? products[i]
                                : -notes.erase.down(i) * products[i] * notes.write.across(i);
            return is_below_diagonal(i) ? x : 0;
        };
#pragma unroll
        for (int i = 0; i < 8; i += 2)
            reinterpret_cast<float2 &>(
                notes.triangles.to_invert()[fragment_row(i)][fragment_column(i)]) = {entry(i),
                                                                                     entry(i + 1)};
        __syncwarp();
        return InverseRow(notes.triangles.to_invert());
    }

    // Fills in the factors of each row. Returns how much of its own direction this lane's erases.
    DEVICE float scale_rows() const
    {
        // Two lanes of each quad offer the sums of its two rows.
        const RowSums offered = lane_index() % 2 ? pass.row_sums[1] : pass.row_sums[0];
        const int holder = own_row() % 8 * 4 + own_row() / 8;
        const float norm = __shfl_sync(ALL_LANES, offered.strength, holder);
        if (C::RANK_TWO)
            return norm;
        const float query_norm = __shfl_sync(ALL_LANES, offered.query_other, holder);
        const float key_scale = options.qk_l2norm ? rsqrtf(norm + L2NORM_EPSILON) : 1,
                    query_scale = options.qk_l2norm ? rsqrtf(query_norm + L2NORM_EPSILON) : 1;
        const float beta = notes.beta.of[own_row()];
        if (lane_index() < BLOCK) {
            notes.erase.of[own_row()] = key_scale;
            notes.write.of[own_row()] = beta * key_scale;
            notes.query.of[own_row()] = options.scale * query_scale;
        }
        return beta * norm * key_scale * key_scale;
    }

    // No channel's gates add up to more.
    DEVICE float mildest_gate() const
    {
        float own = 0;
#pragma unroll
        for (int first = 0; first < C::K / 4; first += WARP) {
            const float4 decays = notes.decay[first + lane_index() % (C::K / 4)];
            own = fmaxf(own, fmaxf(fmaxf(decays.x, decays.y), fmaxf(decays.z, decays.w)));
        }
        return __log2f(largest_in_warp(own));
    }

    DEVICE void store_triangles()
    {
        const Triangles &triangles = pass.triangles;
        const auto store = [&](TriangleName which, const Floats &below, auto diagonal) {
            Floats entries;
#pragma unroll
            for (int i = 0; i < 8; i++)
                entries[i] = is_below_diagonal(i) ? below[i]
                             : is_on_diagonal(i)  ? diagonal(pass.row_sums[i / 2 % 2])
                                                  : 0;
            notes.triangles.template store<CAREFUL>(which, entries, pass.range);
        };
        if (C::OUTPUTS)
            store(QUERY_KEY, triangles.query_key, [](RowSums sums) { return sums.query_key; });
        if constexpr (C::RANK_TWO) {
            if (C::OUTPUTS)
                store(QUERY_B, triangles.query_b, [](RowSums sums) { return sums.query_other; });
            store(DELTA_K, triangles.delta_k, [](RowSums) { return 0.0f; });
        }
    }

    // For a fragment's element i. Most of its quarters lie wholly on one side.
    DEVICE static bool is_below_diagonal(int i)
    {
        return i / 2 == 1 || (i / 2 != 2 && fragment_column(i % 2) < fragment_row(0));
    }

    DEVICE static bool is_on_diagonal(int i)
    {
        return i / 2 % 3 == 0 && fragment_column(i % 2) == fragment_row(0);
    }

    Pass pass;
    ChannelNotes<C::K, C::RANK_TWO> &notes;
    const op_options &options;
};

} // namespace recurd::blockwise

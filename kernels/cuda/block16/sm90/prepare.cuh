// A preparing warp: all of a block that does not involve the state.
#pragma once

#include "kernels/cuda/block16/inverse.cuh"
#include "kernels/cuda/block16/sm90/products.cuh"
#include "kernels/cuda/primitives/margins.cuh"

namespace recurd::channels
{

template <class C>
class Preparer
{
  public:
    DEVICE Preparer(const Launch &launch, Shared<C> &shared, int warp)
        : launch(launch), call(launch.call), shared(shared), stage{warp}, load{warp}
    {
    }

    DEVICE void run()
    {
        for (;; stage.advance(C::PREPARING), load.advance(C::PREPARING)) {
            shared.loaded[load.index].wait(load.parity);
            if (uniform(notes().span.rows) == Notes<C>::FINISHED)
                return;
            prepare();
            fence_for_async_reads();
            shared.ready[stage.index].arrive_as_warp();
        }
    }

  private:
    DEVICE Notes<C> &notes() const
    {
        return shared.notes[stage.index];
    }

    // Where a lane has a row to itself, both halves of the warp do the same.
    DEVICE static int own_row()
    {
        return lane_index() % BLOCK;
    }

    DEVICE void prepare() const
    {
        ChannelPass<C> pass(launch, shared, stage.index);
        pass.take_plainly();
        if constexpr (!C::SOLVES)
            store_triangles<false>(pass);
        else if (__builtin_expect(!solve(pass), false))
            prepare_carefully();
    }

    // Stores the triangles and the inverse. Returns whether bf16 operands are good enough.
    DEVICE bool solve(const ChannelPass<C> &pass) const
    {
        const float strength = scale_rows(pass.row_sums);
        __syncwarp();
        store_triangles<false>(pass);
        __syncwarp();
        Margins margins;
        RangeWatch<bf16> range;
        margins.add_token(strength, mildest_gate() / BLOCK);
        margins.add_squares(strength, invert(notes().solved, notes().inverse, range));
        return __all_sync(ALL_LANES, margins.hold());
    }

    DEVICE void prepare_carefully() const
    {
        ChannelPass<C> pass(launch, shared, stage.index);
        __syncwarp();
        pass.take_carefully();
        store_triangles<true>(pass);
        if (lane_index() == 0)
            notes().flags |= NEEDS_CARE;
    }

    // Fills in the factors of each row. Returns how much of its own direction this lane's erases.
    DEVICE float scale_rows(const RowSums (&sums)[2]) const
    {
        // Two lanes of each quad offer the sums of its two rows.
        const RowSums offered = lane_index() % 2 ? sums[1] : sums[0];
        const int holder = own_row() % 8 * 4 + own_row() / 8;
        const float norm = __shfl_sync(ALL_LANES, offered.strength, holder);
        if (C::RANK_TWO)
            return norm;
        const op_options &options = call.options;
        const float query_norm = __shfl_sync(ALL_LANES, offered.query_other, holder);
        const float key_scale = options.qk_l2norm ? rsqrtf(norm + L2NORM_EPSILON) : 1,
                    query_scale = options.qk_l2norm ? rsqrtf(query_norm + L2NORM_EPSILON) : 1;
        const float beta = notes().write.of[own_row()];
        __syncwarp();
        if (lane_index() < BLOCK) {
            notes().erase.of[own_row()] = key_scale;
            notes().write.of[own_row()] = beta * key_scale;
            notes().query.of[own_row()] = options.scale * query_scale;
        }
        return beta * norm * key_scale * key_scale;
    }

    // No channel's gates add up to more.
    DEVICE float mildest_gate() const
    {
        const float4 decays = notes().decay[lane_index() % (C::K / 4)];
        const float own = fmaxf(fmaxf(decays.x, decays.y), fmaxf(decays.z, decays.w));
        return __log2f(__uint_as_float(__reduce_max_sync(ALL_LANES, __float_as_uint(own))));
    }

    template <bool CAREFUL>
    DEVICE void store_triangles(const ChannelPass<C> &pass) const
    {
        const Triangles &triangles = pass.triangles;
        const auto store = [&](int which, const Floats &below, auto diagonal) {
            Floats entries;
#pragma unroll
            for (int i = 0; i < 8; i++)
                entries[i] = is_below_diagonal(i) ? below[i]
                             : is_on_diagonal(i)  ? diagonal(pass.row_sums[i / 2 % 2])
                                                  : 0;
            const Split split(entries);
            notes().triangles[which].high.store(split.high);
            if (CAREFUL)
                notes().triangles[which].low.store(split.low);
        };
        if (C::OUTPUTS)
            store(QUERY_KEY, triangles.query_key, [](RowSums sums) { return sums.query_key; });
        if constexpr (C::RANK_TWO) {
            if (C::OUTPUTS)
                store(QUERY_B, triangles.query_b, [](RowSums sums) { return sums.query_other; });
            store(DELTA_K, triangles.delta_k, [](RowSums) { return 0.0f; });
        }
        if constexpr (C::SOLVES) {
            const auto entry = [&](int i) {
                const float x = C::RANK_TWO ? triangles.delta_b[i]
                                            : -notes().erase.down(i) * triangles.delta_k[i] *
                                                  notes().write.across(i);
                return is_below_diagonal(i) ? x : 0;
            };
#pragma unroll
            for (int i = 0; i < 8; i += 2)
                reinterpret_cast<float2 &>(notes().solved[fragment_row(i)][fragment_column(i)]) = {
                    entry(i), entry(i + 1)};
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

    const Launch &launch;
    const Call &call;
    Shared<C> &shared;
    Turn<C::STAGES> stage;
    Turn<C::LOAD_BARRIERS> load;
};

} // namespace recurd::channels

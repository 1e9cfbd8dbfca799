// Preparing a block with a gate per head, by one warp: its factors, its triangle and its inverse.
#pragma once

#include "kernels/cuda/block16/stage.cuh"
#include "kernels/cuda/primitives/margins.cuh"

namespace recurd::blockwise
{

template <class T, int K>
class HeadPreparation
{
  public:
    DEVICE HeadPreparation(const Launch &launch, Stage<K, Form::PER_HEAD> &stage)
        : launch(launch), call(launch.call), stage(stage), notes(stage.notes)
    {
    }

    // `gate` is that of this lane's own row. Returns whether the block needs care.
    DEVICE bool run(Gate gate)
    {
        multiply_rows();
        __syncwarp();
        const float strength = scale_rows(gate);
        __syncwarp();

        // The decay between two rows, and what the earlier one writes with.
        Floats weights;
#pragma unroll
        for (int i = 0; i < 8; i++)
            weights[i] = notes.weight.across(i) *
                         fast_exp2(notes.gate_sum.down(i) - notes.gate_sum.across(i));
#pragma unroll
        for (int i = 0; i < 8; i++)
            query_key[i] = fragment_column(i) <= fragment_row(i) && launch.has_outputs()
                               ? notes.query_scale.down(i) * query_key[i] * weights[i]
                               : 0;
        if (!call.delta)
            return store([](auto, auto &) {}, true);

        Triangle &triangle = notes.triangles.to_invert();
#pragma unroll
        for (int i = 0; i < 8; i++)
            triangle[fragment_row(i)][fragment_column(i)] =
                fragment_column(i) < fragment_row(i)
                    ? -notes.key_scale.down(i) * key_key[i] * weights[i]
                    : 0;
        __syncwarp();
        const InverseRow inverse(triangle);
        Margins margins;
        margins.add_token(strength, gate_log2(gate.g));
        margins.add_squares(strength, inverse.squares());
        return store(
            [&](auto careful, auto &range) {
                notes.triangles.store_inverse<decltype(careful)::value>(inverse, range);
            },
            margins.hold());
    }

  private:
    // Stores the triangle, and calls store_inverse(is_careful, range). K and Q are exact as they
    // came, so a block that needs care only has to be stored again. Returns whether it does.
    template <class StoreInverse>
    DEVICE bool store(StoreInverse store_inverse, bool is_sound) const
    {
        RangeWatch<T> range;
        notes.triangles.store<false>(QUERY_KEY, query_key, range);
        store_inverse(std::false_type{}, range);
        if (__builtin_expect(__all_sync(ALL_LANES, is_sound && !range.overflowed()), true))
            return false;
        RangeWatch<bf16> no_limit;
        notes.triangles.store<true>(QUERY_KEY, query_key, no_limit);
        store_inverse(std::true_type{}, no_limit);
        return true;
    }

    DEVICE static void multiply(Floats &to, const Tile<K> &left, const Tile<K> &right)
    {
        pipelined<K / BLOCK>(
            [&](int i) {
                return FragmentPair{left.block(i).load(), right.right_operand(i)};
            },
            [&](int, const FragmentPair &pair) {
                multiply_transposed<T>(to, pair.first, pair.second);
            });
    }

    // Q K' and K K', and the rows' norms.
    DEVICE void multiply_rows()
    {
        const bool outputs = launch.has_outputs(), norms = call.options.qk_l2norm;
        Floats query_query = {};
        if (outputs)
            multiply(query_key, stage.tiles.q, stage.tiles.k);
        if (!norms && !call.delta)
            return;
        multiply(key_key, stage.tiles.k, stage.tiles.k);
        if (outputs && norms)
            multiply(query_query, stage.tiles.q, stage.tiles.q);
#pragma unroll
        for (const int i : {0, 1, 6, 7})
            if (fragment_row(i) == fragment_column(i)) {
                notes.key_norm.of[fragment_row(i)] = key_key[i];
                notes.query_norm.of[fragment_row(i)] = query_query[i];
            }
    }

    // Fills in the factors of each row. Returns how much of its own direction this lane's erases.
    DEVICE float scale_rows(Gate gate)
    {
        const int row = own_row();
        const float key_norm = notes.key_norm.of[row];
        float key_scale = 1, query_scale = 1;
        if (call.options.qk_l2norm) {
            key_scale = rsqrtf(key_norm + L2NORM_EPSILON);
            query_scale = rsqrtf(notes.query_norm.of[row] + L2NORM_EPSILON);
        }
        const float sum = running_sum(lane_index() < BLOCK ? gate_log2(gate.g) : 0);
        const float so_far = fast_exp2(sum);
        const float after = fast_exp2(__shfl_sync(ALL_LANES, sum, BLOCK - 1) - sum);
        if (lane_index() < BLOCK) {
            notes.gate_sum.of[row] = sum;
            notes.key_scale.of[row] = key_scale;
            notes.query_scale.of[row] = query_scale;
            notes.weight.of[row] = gate.beta * key_scale;
            notes.erase.of[row] = so_far * key_scale;
            notes.query.of[row] = so_far * query_scale;
            notes.write.of[row] = after * gate.beta * key_scale;
        }
        if (lane_index() == BLOCK - 1)
            notes.decay = so_far;
        return gate.beta * key_norm * key_scale * key_scale;
    }

    const Launch &launch;
    const Call &call;
    Stage<K, Form::PER_HEAD> &stage;
    HeadNotes &notes;
    Floats query_key = {}, key_key = {};
};

} // namespace recurd::blockwise

// The state of a chunked kernel: S', in accumulators. A warp has 16 value columns of S as the rows
// of its blocks, so they are an operand of every product, and never enter shared memory.
#pragma once

#include "kernels/cuda/primitives/slots.cuh"
#include "kernels/cuda/primitives/tiles.cuh"

namespace recurd
{

template <class T, int K>
struct FragmentState {
    static constexpr int BLOCKS = K / BLOCK;

    float s[8 * BLOCKS];

    // What a job starts from. `first_column` is this warp's, here and below.
    DEVICE void load(const Launch &launch, const Job &job, Extent extent, int first_column)
    {
        const float diagonal = job.kind == Job::TRANSITION ? TRANSITION_SCALE : 0;
        const int2 first = first_element(first_column);
        const int lead = first.y - first.x;
#pragma unroll
        for (int i = 0; i < 8 * BLOCKS; i++)
            s[i] = row_step(i) - column_step(i) == lead ? diagonal : 0;
        const StateView from = launch.source(job);
        if (!from.data)
            return;
        const bool pairs = comes_in_pairs(from, extent);
        if (from.dtype == RECURD_F32) {
            if (pairs)
                for_each_pair<float2>(from, extent, first_column, [&](int i, float2 pair) {
                    s[i] = pair.x;
                    s[i + 1] = pair.y;
                });
            else
                for_each_element<float>(from, extent, first_column,
                                        [&](int i, float x) { s[i] = x; });
            return;
        }

        // Only bits move until all the loads have started.
        if (pairs) {
            for_each_pair<float>(from, extent, first_column,
                                 [&](int i, float pair) { s[i] = pair; });
#pragma unroll
            for (int i = 0; i < 8 * BLOCKS; i += 2)
                s[i + 1] = __uint_as_float(__float_as_uint(s[i]) >> 16);
        } else {
            for_each_element<uint16_t>(from, extent, first_column,
                                       [&](int i, uint16_t x) { s[i] = __uint_as_float(x); });
        }
#pragma unroll
        for (float &x : s)
            x = bits_to_float(__float_as_uint(x), from.dtype);
    }

    // Without MAY_PAIR this is half the code, and slower on [V, K] states.
    template <bool MAY_PAIR = true>
    DEVICE void store(const StateView &to, Extent extent, int first_column) const
    {
        const bool pairs = MAY_PAIR && comes_in_pairs(to, extent);
        if (pairs && to.dtype == RECURD_F32)
            for_each_pair<float2>(to, extent, first_column, [&](int i, float2 &pair) {
                pair = {s[i], s[i + 1]};
            });
        else if (pairs)
            for_each_pair<uint32_t>(to, extent, first_column, [&](int i, uint32_t &pair) {
                pair = pack(to.dtype, s[i], s[i + 1]);
            });
        else if (to.dtype == RECURD_F32)
            for_each_element<float>(to, extent, first_column, [&](int i, float &x) { x = s[i]; });
        else
            for_each_element<uint16_t>(to, extent, first_column,
                                       [&](int i, uint16_t &x) { x = pack(to.dtype, s[i], 0); });
    }

    // Whether load_square() and store_square() can take the state, in a warp whose columns lie
    // inside it. With constant offsets they are a third as long as the general ways, which counts
    // where jobs are short: a split's kernels only just fit the instruction cache together.
    DEVICE static bool is_square(const StateView &state, Extent extent)
    {
        return state.data && state.dtype == RECURD_F32 && !state.v_first && extent.rows == K &&
               extent.columns == K;
    }

    DEVICE void load_square(const StateView &from, int first_column)
    {
        const float *first = first_in_square(from, first_column);
#pragma unroll
        for (int i = 0; i < 8 * BLOCKS; i++)
            s[i] = first[row_step(i) * K + column_step(i)];
    }

    DEVICE void store_square(const StateView &to, int first_column) const
    {
        float *first = first_in_square(to, first_column);
#pragma unroll
        for (int i = 0; i < 8 * BLOCKS; i++)
            first[row_step(i) * K + column_step(i)] = s[i];
    }

    DEVICE float size() const
    {
        return largest_magnitude<8 * BLOCKS>([&](int i) { return s[i]; });
    }

    DEVICE void scale(float factor)
    {
#pragma unroll
        for (float &x : s)
            x *= factor;
    }

    DEVICE Fragment operand(int block) const
    {
        return pack_floats<T>(s + 8 * block);
    }

  protected:
    // The row and column of element 0, in S.
    DEVICE static int2 first_element(int first_column)
    {
        const int lane = opaque(threadIdx.x) & (WARP - 1);
        return {lane % 4 * 2, first_column + lane / 4};
    }

    DEVICE static float *first_in_square(const StateView &state, int first_column)
    {
        const int2 first = first_element(first_column);
        return in_global(static_cast<float *>(state.data)) + (first.x * K + first.y);
    }

    // How far element i lies from element 0, in S.
    DEVICE static constexpr int row_step(int i)
    {
        return i / 8 * BLOCK + (i & 1) + (i & 4) * 2;
    }

    DEVICE static constexpr int column_step(int i)
    {
        return (i & 2) * 4;
    }

    // How many rows of the matrix lie from element 0's on, in each of this lane's two columns.
    DEVICE static int2 rows_left(Extent extent, int2 first)
    {
        return {first.y < extent.columns ? extent.rows - first.x : 0,
                first.y + column_step(2) < extent.columns ? extent.rows - first.x : 0};
    }

    // Calls visit(i, element) on those that lie inside the matrix. One pointer walks down the rows,
    // since the compiler would otherwise work out all the addresses at once, and spill them.
    template <class Element, class Visit>
    DEVICE static void for_each_element(const StateView &state, Extent extent, int first_column,
                                        Visit visit)
    {
        const int2 first = first_element(first_column), strides = state.strides(extent);
        const int2 left = rows_left(extent, first);
        const int down = opaque(strides.x), across = opaque(strides.y * column_step(2));
        Element *at = static_cast<Element *>(state.data) + (first.x * down + first.y * strides.y);
#pragma unroll
        for (int row = 0; row < 4 * BLOCKS; row++) {
            const int i = row / 2 * 4 + row % 2;
            if (row_step(i) < left.x)
                visit(i, in_global(at)[0]);
            if (row_step(i) < left.y)
                visit(i + 2, in_global(at)[across]);
            at = opaque(at + (row % 2 ? 7 * down : down));
        }
    }

    // In a [V, K] state, elements i and i + 1 are aligned neighbours for every even i.
    DEVICE static bool comes_in_pairs(const StateView &state, Extent extent)
    {
        return state.v_first && extent.rows % 4 == 0;
    }

    template <class Pair, class Visit>
    DEVICE static void for_each_pair(const StateView &state, Extent extent, int first_column,
                                     Visit visit)
    {
        const int2 first = first_element(first_column), left = rows_left(extent, first);
        Pair *at = static_cast<Pair *>(state.data) + (first.y * extent.rows + first.x) / 2;
        Pair *const columns[] = {at, at + column_step(2) / 2 * extent.rows};
#pragma unroll
        for (int i = 0; i < 8 * BLOCKS; i += 2)
            if (row_step(i) < (i & 2 ? left.y : left.x))
                visit(i, in_global(columns[i / 2 % 2])[row_step(i) / 2]);
    }
};

// One thread of each block that takes a chunk carefully calls this.
DEVICE void count_careful_chunk(const Launch &launch)
{
    if (launch.counters && launch.pass == Pass::OUTPUTS && blockIdx.y == 0)
        atomicAdd(&launch.counters->careful_chunks, 1);
}

} // namespace recurd

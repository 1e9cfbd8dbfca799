// The state of a chunked kernel: S', in accumulators. A warp has 16 value columns of S as the rows
// of its blocks, so they are an operand of every product, and never enter shared memory.
#pragma once

#include "kernels/cuda/primitives/launch.cuh"
#include "kernels/cuda/primitives/tiles.cuh"

namespace recurd
{

template <class T, int K>
struct FragmentState {
    static constexpr int BLOCKS = K / BLOCK;

    float s[8 * BLOCKS];

    // What a job starts from if it has no `from`. `first_column` is this warp's.
    DEVICE void reset(const Job &job, int first_column)
    {
        const float diagonal = job.kind == Job::TRANSITION ? TRANSITION_SCALE : 0;
        const int2 first = first_element(first_column);
        const int lead = first.y - first.x;
#pragma unroll
        for (int i = 0; i < 8 * BLOCKS; i++)
            s[i] = row_step(i) - column_step(i) == lead ? diagonal : 0;
    }

    template <class Element>
    DEVICE void load(const Element *from, Extent extent, int first_column)
    {
        for_each_element(extent, first_column,
                         [&](int i, int index) { s[i] = float(from[index]); });
    }

    template <class Element>
    DEVICE void store(Element *to, Extent extent, int first_column) const
    {
        for_each_element(extent, first_column,
                         [&](int i, int index) { to[index] = Element(s[i]); });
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

    // How far element i lies from element 0, in S.
    DEVICE static constexpr int row_step(int i)
    {
        return i / 8 * BLOCK + (i & 1) + (i & 4) * 2;
    }

    DEVICE static constexpr int column_step(int i)
    {
        return (i & 2) * 4;
    }

    // Calls visit(i, index in the matrix) on the elements that lie inside it.
    template <class Visit>
    DEVICE static void for_each_element(Extent extent, int first_column, Visit visit)
    {
        const auto [row, column] = first_element(first_column);
        const int first = row * extent.columns + column;
#pragma unroll
        for (int i = 0; i < 8 * BLOCKS; i++)
            if (row + row_step(i) < extent.rows && column + column_step(i) < extent.columns)
                visit(i, first + row_step(i) * extent.columns + column_step(i));
    }
};

// One thread of each block that takes a chunk carefully calls this.
DEVICE void count_careful_chunk(const Launch &launch)
{
    if (launch.tally && launch.pass == Pass::OUTPUTS && blockIdx.y == 0)
        atomicAdd(&launch.tally->careful_chunks, 1);
}

} // namespace recurd

// Inverting the triangle of a block of 16 rows, by one warp.
#pragma once

#include "kernels/cuda/block16/block.cuh"

namespace recurd::blockwise
{

// A lane's own row of (I - N)^-1 - I, for a triangle N that is zero on and above its diagonal. It
// is found by substitution in fp32. Without the identity, that part of U escapes rounding.
class InverseRow
{
  public:
    DEVICE explicit InverseRow(const Triangle &triangle)
    {
#pragma unroll
        for (int first = 0; first < BLOCK; first += 4)
            store_quad(x + first, load_quad(&triangle[own_row()][first]));
#pragma unroll
        for (int m = BLOCK - 2; m > 0; m--)
#pragma unroll
            for (int first = 0; first < m; first += 4) {
                const float4 entries = load_quad(&triangle[m][first]);
#pragma unroll
                for (int j = first; j < first + 4 && j < m; j++)
                    x[j] += x[m] * (&entries.x)[j - first];
            }
    }

    DEVICE float squares() const
    {
        float sum = 0;
#pragma unroll
        for (int j = 0; j < BLOCK - 1; j++)
            sum += x[j] * x[j];
        return sum;
    }

    // Rounds the inverse into `part`. Another call does the same with what that left out.
    template <class T>
    DEVICE void store_part(RightOperand &part, RangeWatch<T> &range)
    {
        const int side = lane_index() / BLOCK;
        const Fragment columns = pack_block<T>([&](int i) { return side ? x[8 + i] : x[i]; });
        range.see(columns);
        part.store_row(own_row(), side, columns);
#pragma unroll
        for (int i = 0; i < 8; i++)
            x[i] = x[8 + i] = (side ? x[8 + i] : x[i]) - element_of<T>(columns, i);
    }

  private:
    alignas(16) float x[BLOCK];
};

} // namespace recurd::blockwise

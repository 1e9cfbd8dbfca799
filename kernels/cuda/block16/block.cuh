// Blocks of 16 rows in shared memory and in registers, as both kernels of this folder keep them.
#pragma once

#include "kernels/cuda/primitives/tiles.cuh"

namespace recurd::blockwise
{

// 16 rows of 16-bit elements, or room for wider ones. The padding spreads the rows over the banks.
template <int COLUMNS, int ELEMENT_BYTES = 2>
struct Tile {
    static constexpr int DATA_BYTES = COLUMNS * ELEMENT_BYTES, ROW_BYTES = DATA_BYTES + 16;
    uint4 units[COLUMNS > 0 ? BLOCK *ROW_BYTES / 16 : 1];

    // The 16 columns from number 16 index on.
    DEVICE BlockAddress block(int index = 0) const
    {
        const uint32_t lane = lane_index();
        return {shared_address(this) + lane % 16 * ROW_BYTES + lane / 16 * 16 + index * 32};
    }

    // The same block, in the order of registers that a right operand needs.
    DEVICE Fragment right_operand(int index = 0) const
    {
        const uint32_t lane = lane_index(), row = lane % 8 + lane / 16 * 8;
        const Fragment f =
            BlockAddress{shared_address(this) + row * ROW_BYTES + lane / 8 % 2 * 16 + index * 32}
                .load();
        return {f.pairs[0], f.pairs[2], f.pairs[1], f.pairs[3]};
    }

    template <class Element>
    DEVICE Element *row(int index)
    {
        return reinterpret_cast<Element *>(units + index * (ROW_BYTES / 16));
    }
};

using Floats = float[8]; // a lane's part of 16 x 16

// In fp32. The padding spreads the rows over the banks.
using Triangle = float[BLOCK][BLOCK + 4];

// A number for each row of a block.
struct alignas(16) PerRow {
    float of[BLOCK];

    // For a fragment's element `index`, if the block's rows are the fragment's rows ...
    DEVICE float down(int index) const
    {
        return of[fragment_row(index)];
    }

    // ... or its columns.
    DEVICE float across(int index) const
    {
        const float2 pair = reinterpret_cast<const float2 &>(of[fragment_column(index & 4)]);
        return index % 2 ? pair.y : pair.x;
    }
};

// A block as the right operand of multiply_transposed(), each lane's part in one piece.
class RightOperand
{
  public:
    DEVICE void store(const Fragment &block)
    {
        parts[lane_index()] = {block.pairs[0], block.pairs[2], block.pairs[1], block.pairs[3]};
    }

    // The same from a lane that has eight columns of one row: the left or the right `side`.
    DEVICE void store_row(int row, int side, const Fragment &columns)
    {
#pragma unroll
        for (int c = 0; c < 4; c++)
            (&parts[row % 8 * 4 + c].x)[row / 8 * 2 + side] = columns.pairs[c];
    }

    DEVICE Fragment load() const
    {
        const uint4 part = parts[lane_index()];
        return {part.x, part.z, part.y, part.w};
    }

  private:
    uint4 parts[WARP];
};

// Of the lanes' magnitudes, or NaN if one is.
DEVICE float largest_in_warp(float size)
{
    return __uint_as_float(__reduce_max_sync(ALL_LANES, __float_as_uint(size)));
}

// Where a lane has a row to itself, both halves of the warp do the same.
DEVICE int own_row()
{
    return lane_index() % BLOCK;
}

} // namespace recurd::blockwise

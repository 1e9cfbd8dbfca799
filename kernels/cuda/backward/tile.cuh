// Blocks of bf16 in memory, in which the kernels on the tensor cores pass things on.
#pragma once

#include "kernels/cuda/backward/entry.cuh"

namespace recurd::gradients
{

constexpr int THREADS = CHUNK_BLOCKS * WARP;

// The fragment of a block's transpose.
DEVICE Fragment transposed(const Fragment &block)
{
    const auto flip = [](uint32_t quarter) {
        asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(quarter));
        return quarter;
    };
    return {flip(block.pairs[0]), flip(block.pairs[2]), flip(block.pairs[1]), flip(block.pairs[3])};
}

// sums += a b'
DEVICE void multiply(float *sums, const Fragment &a, const Fragment &b)
{
    multiply_transposed<bf16>(sums, a, b);
}

// ldmatrix fills four neighbouring registers. To have a block's second and third quarters in each
// other's place without moving them, a lane gives the address that this lane would.
DEVICE int swapped_lane()
{
    const int lane = lane_index();
    return lane % 8 + (lane & 8) * 2 + (lane & 16) / 2;
}

DEVICE Fragment swap_quarters(const Fragment &block)
{
    return {block.pairs[0], block.pairs[2], block.pairs[1], block.pairs[3]};
}

// 16 x 16 elements of bf16 as four quarters, which suits both ldmatrix and a warp's own loads.
struct alignas(16) Tile {
    uint32_t words[4][WARP];

    DEVICE Fragment read() const
    {
        const int lane = lane_index();
        return {words[0][lane], words[1][lane], words[2][lane], words[3][lane]};
    }

    DEVICE void write(const Fragment &block)
    {
#pragma unroll
        for (int i = 0; i < 4; i++)
            words[i][lane_index()] = block.pairs[i];
    }

    DEVICE uint16_t &element(int row, int column)
    {
        return reinterpret_cast<uint16_t *>(
            words[row / 8 + column / 8 * 2])[row % 8 * 8 + column % 8];
    }

    DEVICE BlockAddress in_shared() const
    {
        return {shared_address(this) + lane_index() * 16};
    }

    // Like in_shared().load(), but into the pairs of registers that a right operand needs.
    DEVICE Fragment load_for_right() const
    {
        return swap_quarters(BlockAddress{shared_address(this) + swapped_lane() * 16}.load());
    }
};

// The parts of 16 columns of the state before a chunk, or of the gradient of the one after it. Each
// tile has the columns as its rows.
DEVICE Tile *state_tiles(const Pass &pass, int chunk, int head, bool backwards, int slice)
{
    const int64_t matrix = (int64_t(chunk) * pass.call.shape.value_heads + head) * 2 + backwards;
    return pass.states + (matrix * pass.slices + slice) * pass.parts;
}

} // namespace recurd::gradients

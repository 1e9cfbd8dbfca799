// The backward pass on Hopper's wgmma, where a head has one gate. It follows blocks.cuh's formulas
// on a whole chunk of 64 rows. The decay between two rows is then a number, so Q and K stay as they
// came and are shared by a key head's value heads, and all else goes into factors for each row:
//
//   G is the running sum of the gates; r_q and r_k hold `scale` and the L2 norms' factors
//   W_ij = e^(G_i - G_j) r_k,j for j <= i
//   P = W * (r_q Q K') beta,   N = -W * (r_k K K') beta
//
// T is not formed. The scans substitute a block of 16 rows at a time, with the inverses of the four
// blocks on the diagonal. Rows past a sequence's end are zero, with g = beta = 0.
#pragma once

#include "kernels/cuda/backward/sm90/row_maps.cuh"
#include "kernels/cuda/backward/tile.cuh"
#include "kernels/cuda/chunk64/sm90/wgmma.cuh"
#include "kernels/cuda/primitives/gates.cuh"

namespace recurd::gradients::sm90
{

constexpr int PARTS = 8; // narrower keys are padded with zeros
constexpr int KEY_PANELS = PARTS / Panel::BLOCKS;

// A number for each row of a chunk.
struct alignas(16) PerRow {
    float of[CHUNK_ROWS];

    // Those of a lane's elements of a fragment, whose columns are the rows of this block.
    struct Columns {
        float2 near, far;

        DEVICE float operator[](int index) const
        {
            const float2 &pair = index & 4 ? far : near;
            return index % 2 ? pair.y : pair.x;
        }
    };

    DEVICE Columns columns(int block) const
    {
        const float2 *pairs =
            reinterpret_cast<const float2 *>(of + block * BLOCK) + lane_index() % 4;
        return {pairs[0], pairs[4]};
    }
};

struct RowFactors {
    PerRow gate_sum; // G, to base 2
    PerRow q, key, beta;
};

struct ScanFactors {
    PerRow read_q; // e^G r_q
    PerRow read_a; // -e^G r_k
    PerRow write;  // e^(G_63 - G) beta r_k
    alignas(16) float decay;
};

// The blocks on and below the diagonal.
struct Triangle {
    Tile tiles[CHUNK_BLOCKS * (CHUNK_BLOCKS + 1) / 2];

    DEVICE Tile &block(int row, int column)
    {
        return tiles[row * (row + 1) / 2 + column];
    }
};

// Of one chunk and value head. In this order, each scan needs one stretch of it.
struct ScanRecord {
    Triangle solver; // N's blocks, but the inverses on the diagonal
    ScanFactors factors;
    Triangle p;
};

struct alignas(128) ChunkRecord {
    ScanRecord scan;
    RowFactors rows;

    DEVICE static ChunkRecord &find(const Pass &pass, int chunk, int head)
    {
        return reinterpret_cast<ChunkRecord *>(
            pass.records)[int64_t(chunk) * pass.call.shape.value_heads + head];
    }
};

struct Keys {
    Panel q[KEY_PANELS], k[KEY_PANELS];
};

DEVICE void load_keys(Panel (&to)[KEY_PANELS], const RowMap &map, piece rows, int key_head,
                      AsyncBarrier &landed)
{
#pragma unroll
    for (int panel = 0; panel < KEY_PANELS; panel++)
        map.load(to[panel], rows, key_head, panel * Panel::SIDE, landed);
}

// 64 columns of S' before a chunk, or of dS' after it. They lie in memory as in shared memory.
DEVICE Tile *state_band(const Pass &pass, int chunk, int head, bool backwards, int first_column)
{
    return state_tiles(pass, chunk, head, backwards, first_column / BLOCK);
}

// The products below run on until wgmma::wait().

// d = a b', for 128 channels.
DEVICE void multiply_keys(float *d, const Panel *a, const Panel *b)
{
#pragma unroll
    for (int part = 0; part < PARTS; part++)
        wgmma::multiply_transposed<bf16>(d, wgmma::Operand(a[part / 4]).block_column(part % 4),
                                         wgmma::Operand(b[part / 4]).block_column(part % 4),
                                         part > 0);
}

// d += a b, where b has 64 rows and 128 channels.
DEVICE void add_product(float *d, const Fragment (&a)[CHUNK_BLOCKS], const Panel *b)
{
#pragma unroll
    for (int block = 0; block < CHUNK_BLOCKS; block++)
        wgmma::multiply_add<bf16>(d, a[block], wgmma::Operand(*b, sizeof(Panel)).block_row(block));
}

// Whether a fragment's element is on the diagonal of the chunk, or how far below it.
DEVICE int below_diagonal(int block_row, int block_column, int index)
{
    return (block_row - block_column) * BLOCK + fragment_row(index) - fragment_column(index);
}

} // namespace recurd::gradients::sm90

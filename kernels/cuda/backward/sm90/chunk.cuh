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

#include "kernels/cuda/backward/tile.cuh"
#include "kernels/cuda/chunk64/sm90/copies.cuh"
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

// Of one chunk and value head.
struct alignas(128) ChunkRecord {
    Triangle p;
    Triangle solver; // N's blocks, but the inverses on the diagonal
    RowFactors rows;
    ScanFactors scan;

    DEVICE static ChunkRecord &find(const Pass &pass, int chunk, int head)
    {
        return reinterpret_cast<ChunkRecord *>(
            pass.records)[int64_t(chunk) * pass.call.shape.value_heads + head];
    }
};

// By THREAD_COUNT threads, to shared memory.
template <int THREAD_COUNT, class Item>
DEVICE void fetch_item(Item &to, const Item &from)
{
#pragma unroll
    for (int first = 0; first < int(sizeof(Item)); first += THREAD_COUNT * 16)
        if (const int offset = first + threadIdx.x * 16; offset < int(sizeof(Item)))
            copy_async<16>(shared_address(&to) + offset,
                           reinterpret_cast<const char *>(&from) + offset);
}

using ViewOfStep = view step_views::*;

// A thread's 16 bytes of every STRIDE-th row of a chunk. A token has 1, 2 or 4 rows, so they all
// have the same view.
template <int STRIDE>
class RowWalk
{
  public:
    DEVICE RowWalk(const backward_call &call, ViewOfStep member, piece chunk, int head,
                   int first_row, int column)
        : rows_left(chunk.count - first_row)
    {
        const int shift = call.steps / 2;
        const view &from = call.step[first_row & (call.steps - 1)].*member;
        first = static_cast<bf16 *>(from.data) +
                ((chunk.first + first_row) >> shift) * from.token_stride +
                (head * from.width + column);
        jump = (STRIDE >> shift) * from.token_stride;
        columns_left = from.width - column;
    }

    // For the i-th of its rows, so many panels further.
    DEVICE bool has(int i, int panel) const
    {
        return i * STRIDE < rows_left && panel * Panel::SIDE < columns_left;
    }

    DEVICE uint4 *at(int i, int panel) const
    {
        return reinterpret_cast<uint4 *>(first + i * jump + panel * Panel::SIDE);
    }

  private:
    bf16 *first;
    int64_t jump;
    int rows_left, columns_left;
};

// Starts to copy a chunk's rows into panels, by THREAD_COUNT threads. What a view lacks is zero.
template <int THREAD_COUNT, int PANELS>
DEVICE void fetch_rows(Panel *to, const backward_call &call, ViewOfStep member, piece chunk,
                       int head, int first_column = 0)
{
    constexpr int STRIDE = THREAD_COUNT / 8;
    const int row = threadIdx.x / 8, unit = threadIdx.x % 8;
    const RowWalk<STRIDE> walk(call, member, chunk, head, row, first_column + unit * 8);
    const uint32_t first = shared_address(&to->unit(row, unit));
#pragma unroll
    for (int i = 0; i < CHUNK_ROWS / STRIDE; i++)
#pragma unroll
        for (int panel = 0; panel < PANELS; panel++)
            copy_async<16>(first + panel * sizeof(Panel) + i * STRIDE * 128, walk.at(i, panel),
                           walk.has(i, panel));
}

struct Keys {
    Panel q[KEY_PANELS], k[KEY_PANELS];
};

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

// After the wait for a thread's copies: makes everyone's visible to wgmma.
DEVICE void share_copies(int threads)
{
    fence_for_async_reads();
    NamedBarrier{0, threads}.meet();
}

// Whether a fragment's element is on the diagonal of the chunk, or how far below it.
DEVICE int below_diagonal(int block_row, int block_column, int index)
{
    return (block_row - block_column) * BLOCK + fragment_row(index) - fragment_column(index);
}

} // namespace recurd::gradients::sm90

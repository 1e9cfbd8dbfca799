// The h0 correction: h <- M h + N along each chain of summaries, in fp32 without tensor cores.
//
// The links depend on one another, so a block takes only eight columns of h, to keep each step
// short, and has the next tile of M in flight while it multiplies the present one.
#include "kernels/cuda/elements.cuh"
#include "kernels/cuda/kernels.cuh"

namespace recurd
{
namespace
{

constexpr int COLUMNS = 8;
constexpr int TILE = 128;  // rows and columns of M at a time
constexpr int SHARERS = 8; // threads that share a pair of rows
constexpr int THREADS = TILE / 2 * SHARERS;
constexpr int QUADS = TILE / SHARERS / 4;

// Laid out so that the sharers, who read rows four apart, read neighbouring addresses.
struct Columns {
    float4 quads[4][COLUMNS / 4][OP_MAX_HEAD_DIM / 4];

    DEVICE float4 &quad(int row, int index)
    {
        return quads[row % 4][index][row / 4];
    }

    DEVICE float &at(int row, int column)
    {
        return (&quad(row, column / 4).x)[column % 4];
    }
};

// A thread's part of a tile: two rows, and in each a quad out of every eight.
struct Tile {
    float4 quads[2][QUADS];

    DEVICE static int row(int tile_row, int which)
    {
        return tile_row * TILE + threadIdx.x / SHARERS * 2 + which;
    }

    DEVICE static int column(int tile_column, int quad)
    {
        return tile_column * TILE + (quad * SHARERS + threadIdx.x % SHARERS) * 4;
    }

    DEVICE void load(const float *m, int key_dim, int tile_row, int tile_column)
    {
#pragma unroll
        for (int which = 0; which < 2; which++)
#pragma unroll
            for (int quad = 0; quad < QUADS; quad++)
                quads[which][quad] = Extent{key_dim, key_dim}.load4(m, row(tile_row, which),
                                                                    column(tile_column, quad));
    }

    DEVICE void multiply(float (&sums)[2 * COLUMNS], Columns &h, int tile_column) const
    {
#pragma unroll
        for (int quad = 0; quad < QUADS; quad++)
#pragma unroll
            for (int j = 0; j < 4; j++)
#pragma unroll
                for (int index = 0; index < COLUMNS / 4; index++) {
                    const float4 x = h.quads[j][index][column(tile_column, quad) / 4];
#pragma unroll
                    for (int i = 0; i < 8; i++)
                        sums[i / 4 * COLUMNS + index * 4 + i % 4] +=
                            (&quads[i / 4][quad].x)[j] * (&x.x)[i % 4];
                }
    }
};

// Adds up over the sharers, halving at each step what a thread keeps: sharer s ends with the totals
// 2 s and 2 s + 1 in sums[0] and sums[1].
DEVICE void scatter_totals(float (&sums)[2 * COLUMNS])
{
#pragma unroll
    for (const int bit : {4, 2, 1}) {
        const bool upper = threadIdx.x & bit;
#pragma unroll
        for (int i = 0; i < COLUMNS; i++) {
            if (i >= 2 * bit)
                break;
            const float low = sums[i], high = sums[i + 2 * bit];
            sums[i] = (upper ? high : low) + __shfl_xor_sync(ALL_LANES, upper ? low : high, bit);
        }
    }
}

DEVICE void follow(const Launch &launch, const Chain &chain, int first_column, Columns (&h)[2])
{
    const Workspace &workspace = launch.workspace;
    const int key_dim = launch.call.shape.key_dim, value_dim = launch.call.shape.value_dim;
    const int tiles = divide_up(key_dim, TILE), end_link = chain.first_link + chain.links;
    const auto inside = [&](int row, int column) {
        return row < key_dim && first_column + column < value_dim;
    };
    const auto index = [&](int row, int column) { return row * value_dim + first_column + column; };

    Tile next;
    next.load(workspace.transitions[chain.first_link], key_dim, 0, 0);
    for (int i = threadIdx.x; i < tiles * TILE * COLUMNS; i += THREADS) {
        const int row = i / COLUMNS, column = i % COLUMNS;
        h[chain.first_link % 2].at(row, column) =
            inside(row, column) ? chain.root[index(row, column)] : 0;
    }
    __syncthreads();

    for (int link = chain.first_link; link < end_link; link++) {
        float *result = workspace.agenda->link_results[link];
        for (int tile_row = 0; tile_row < tiles; tile_row++) {
            const int row = Tile::row(tile_row, threadIdx.x % SHARERS / 4);
            const int column = threadIdx.x % 4 * 2;
            float offsets[2], sums[2 * COLUMNS] = {};
#pragma unroll
            for (int i = 0; i < 2; i++)
                offsets[i] =
                    inside(row, column + i) ? workspace.offsets[link][index(row, column + i)] : 0;
            for (int tile_column = 0; tile_column < tiles; tile_column++) {
                const Tile tile = next;
                const bool row_ends = tile_column + 1 == tiles;
                const bool link_ends = row_ends && tile_row + 1 == tiles;
                if (link + link_ends < end_link)
                    next.load(workspace.transitions[link + link_ends], key_dim,
                              link_ends ? 0 : tile_row + row_ends, row_ends ? 0 : tile_column + 1);
                tile.multiply(sums, h[link % 2], tile_column);
            }
            scatter_totals(sums);
#pragma unroll
            for (int i = 0; i < 2; i++) {
                const float x = fmaf(sums[i], 1 / TRANSITION_SCALE, offsets[i]);
                h[(link + 1) % 2].at(row, column + i) = x;
                if (result && inside(row, column + i))
                    result[index(row, column + i)] = x;
            }
        }
        __syncthreads();
    }
}

__global__ void __launch_bounds__(THREADS) correct(const __grid_constant__ Launch launch)
{
    __shared__ Columns h[2];
    await_earlier_kernels();
    const Agenda &agenda = *launch.workspace.agenda;
    const int strips = divide_up(launch.call.shape.value_dim, COLUMNS);
    for (int item = blockIdx.x; item < agenda.chain_count * strips; item += gridDim.x)
        follow(launch, Chain(agenda.chains[item / strips]), item % strips * COLUMNS, h);
}

} // namespace

cudaError_t load_chain(bool &overlaps_launches)
{
    cudaFuncAttributes attributes{};
    const cudaError_t result = cudaFuncGetAttributes(&attributes, correct);
    overlaps_launches = attributes.ptxVersion >= 90;
    return result;
}

void run_chain(Queue &queue, const Launch &launch)
{
    queue.launch(correct, queue.gpu.base.info.processors, THREADS, 0, launch);
}

} // namespace recurd

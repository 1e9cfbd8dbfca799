// The h0 correction: h <- M h + N along each chain of summaries, to the accuracy of fp32.
//
// The links depend on one another, so a block takes only eight columns of h, to keep each step
// short, and has the next tile of M in flight while it multiplies the present one.
#include "kernels/cuda/context_parallel/entry.cuh"
#include "kernels/cuda/primitives/elements.cuh"

namespace recurd
{
namespace
{

constexpr int COLUMNS = 8;
constexpr int TILE = 128; // rows and columns of M at a time
constexpr int THREADS = TILE / 16 * WARP;
constexpr int STEPS = TILE / 16;

// Lane 4 r + c of a warp has the rows r and r + 8 of that warp's 16. Of M it holds the columns 4 c
// to 4 c + 3 out of every 16, and of the result it gets the columns 2 c and 2 c + 1.
DEVICE int own_row(int tile_row, int side)
{
    return tile_row * TILE + threadIdx.x / WARP * 16 + lane_index() / 4 + side * 8;
}

DEVICE int own_quad(int tile_column, int step)
{
    return tile_column * TILE + step * 16 + lane_index() % 4 * 4;
}

struct alignas(16) Columns {
    float of[COLUMNS][OP_MAX_HEAD_DIM + 16]; // padded against bank conflicts

    DEVICE float4 quad(int column, int first_row) const
    {
        return reinterpret_cast<const float4 &>(of[column][first_row]);
    }
};

struct Tile {
    float4 quads[2 * STEPS];

    DEVICE void load(const float *m, int key_dim, int tile_row, int tile_column)
    {
        load_quads(quads, m, {key_dim, key_dim}, [&](int i) {
            return int2{own_row(tile_row, i % 2), own_quad(tile_column, i / 2)};
        });
    }
};

// For fp32 inputs, which never go near the tensor cores.
struct PlainProduct {
    DEVICE static void add(float (&sums)[4], const Tile &m, const Columns &h, int tile_column)
    {
#pragma unroll 1
        for (int column = 0; column < COLUMNS; column++) {
            float dots[2] = {};
#pragma unroll
            for (int i = 0; i < 2 * STEPS; i++) {
                const float4 a = m.quads[i], b = h.quad(column, own_quad(tile_column, i / 2));
                dots[i % 2] += a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
            }
            const float totals[] = {lane_sum<1, 4>(dots[0]), lane_sum<1, 4>(dots[1])};
#pragma unroll
            for (int i = 0; i < 4; i++)
                sums[i] += column == lane_index() % 4 * 2 + i % 2 ? totals[i / 2] : 0;
        }
    }
};

// Three TF32 products, of each factor's leading bits and its remainder, come close to fp32.
struct SplitProduct {
    DEVICE static void add(float (&sums)[4], const Tile &m, const Columns &h, int tile_column)
    {
        float parts[2][3][4] = {};
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            const float4 upper = m.quads[2 * step], lower = m.quads[2 * step + 1];
            const float4 x = h.quad(lane_index() / 4, own_quad(tile_column, step));
            add_terms(parts[0], {upper.x, lower.x, upper.y, lower.y}, {x.x, x.y});
            add_terms(parts[1], {upper.z, lower.z, upper.w, lower.w}, {x.z, x.w});
        }
#pragma unroll
        for (int i = 0; i < 4 * 6; i++)
            sums[i % 4] += parts[i / 4 % 2][i / 8][i % 4];
    }

  private:
    // The tensor cores ignore all other bits.
    DEVICE static float remainder(float x)
    {
        return x - __uint_as_float(__float_as_uint(x) & 0xffffe000);
    }

    DEVICE static void add_terms(float (&parts)[3][4], float4 a, float2 b)
    {
        multiply(parts[0], {remainder(a.x), remainder(a.y), remainder(a.z), remainder(a.w)}, b);
        multiply(parts[1], a, {remainder(b.x), remainder(b.y)});
        multiply(parts[2], a, b);
    }

    DEVICE static void multiply(float (&d)[4], float4 a, float2 b)
    {
        asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, "
            "{%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
            : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
            : "r"(__float_as_uint(a.x)), "r"(__float_as_uint(a.y)), "r"(__float_as_uint(a.z)),
              "r"(__float_as_uint(a.w)), "r"(__float_as_uint(b.x)), "r"(__float_as_uint(b.y)));
    }
};

// A block's eight columns of a state, and this thread's four elements in a tile's rows of them.
struct Strip {
    Extent extent;
    int first_column;

    DEVICE static int column(int i)
    {
        return lane_index() % 4 * 2 + i % 2;
    }

    // Where element i is in the state, or -1 if outside.
    DEVICE int index(int tile_row, int i) const
    {
        const int row = own_row(tile_row, i / 2), in_state = first_column + column(i);
        return row < extent.rows && in_state < extent.columns ? row * extent.columns + in_state
                                                              : -1;
    }

    DEVICE void load(float (&x)[4], const float *state, int tile_row) const
    {
#pragma unroll
        for (int i = 0; i < 4; i++)
            x[i] = index(tile_row, i) >= 0 ? state[index(tile_row, i)] : 0;
    }

    // Into h, and into `state` unless that is null.
    DEVICE void store(const float (&x)[4], Columns &h, float *state, int tile_row) const
    {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            h.of[column(i)][own_row(tile_row, i / 2)] = x[i];
            if (state && index(tile_row, i) >= 0)
                state[index(tile_row, i)] = x[i];
        }
    }
};

// All that one step reads from global memory: tile number `tile`, by rows, of a link.
template <int TILES>
struct Operands {
    Tile m;
    float n[4];
    Link link;

    DEVICE void load(const Workspace &workspace, const Strip &strip, int index, int tile)
    {
        link = workspace.table->links[index];
        strip.load(n, workspace.offsets[index], tile / TILES);
        m.load(workspace.transitions[index], strip.extent.rows, tile / TILES, tile % TILES);
    }
};

template <class Product, int TILES>
DEVICE void follow(const Workspace &workspace, const Chain chain, const Strip strip,
                   Columns (&h)[2])
{
    constexpr int PER_LINK = TILES * TILES;
    Operands<TILES> even, odd;
    even.load(workspace, strip, chain.first_link, 0);
    float sums[4];
    for (int tile_row = 0; tile_row < TILES; tile_row++) {
        strip.load(sums, static_cast<const float *>(chain.root), tile_row);
        strip.store(sums, h[0], nullptr, tile_row);
    }

    // A wait for one load is a wait for all that are in flight. So whether to start the next step's
    // is read from memory with this step's, which puts that wait first.
    const auto take_step = [&](int step, const Operands<TILES> &now, Operands<TILES> &next) {
        const int link = step / PER_LINK, tile = step % PER_LINK;
        const bool goes_on = !now.link.last || tile + 1 < PER_LINK;
        if (goes_on)
            next.load(workspace, strip, chain.first_link + (step + 1) / PER_LINK,
                      (step + 1) % PER_LINK);
        if (tile == 0)
            __syncthreads();
        if (tile % TILES == 0)
            sums[0] = sums[1] = sums[2] = sums[3] = 0;
        Product::add(sums, now.m, h[link % 2], tile % TILES);
        if (tile % TILES == TILES - 1) {
#pragma unroll
            for (int i = 0; i < 4; i++)
                sums[i] = fmaf(sums[i], 1 / TRANSITION_SCALE, now.n[i]);
            strip.store(sums, h[(link + 1) % 2], now.link.result, tile / TILES);
        }
        return goes_on;
    };
    for (int step = 0; take_step(step, even, odd) && take_step(step + 1, odd, even);)
        step += 2;
    __syncthreads();
}

template <class Product, int TILES>
__global__ void __launch_bounds__(THREADS) correct(const __grid_constant__ Launch launch)
{
    __shared__ Columns h[2];
    await_earlier_kernels();
    const JobTable &table = *launch.workspace.table;
    const Extent extent{launch.call.shape.key_dim, launch.call.shape.value_dim};
    const int strips = divide_up(extent.columns, COLUMNS), items = table.chain_count * strips;
    for (int item = blockIdx.x; item < items; item += gridDim.x)
        follow<Product, TILES>(launch.workspace, table.chains[item / strips],
                               {extent, item % strips * COLUMNS}, h);
}

// Where M is diagonal, every element has a chain of its own. Several links are fetched at once.
__global__ void __launch_bounds__(THREADS) correct_elements(const __grid_constant__ Launch launch)
{
    constexpr int AT_ONCE = 8;
    await_earlier_kernels();
    const Workspace &workspace = launch.workspace;
    const op_shape &shape = launch.call.shape;
    const int elements = shape.key_dim * shape.value_dim, tiles = divide_up(elements, THREADS);
    for (int item = blockIdx.x; item < workspace.table->chain_count * tiles; item += gridDim.x) {
        const Chain chain = workspace.table->chains[item / tiles];
        const int element = item % tiles * THREADS + threadIdx.x, row = element / shape.value_dim;
        if (element >= elements)
            continue;
        float h = static_cast<const float *>(chain.root)[element];
        bool ended = false;
        for (int first = chain.first_link; !ended; first += AT_ONCE) {
            Link links[AT_ONCE];
            float m[AT_ONCE], n[AT_ONCE];
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++) {
                const int index = min(first + i, launch.workers - 1);
                links[i] = workspace.table->links[index];
                m[i] = workspace.transitions[index][row];
                n[i] = workspace.offsets[index][element];
            }
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++) {
                h = fmaf(m[i], h, n[i]);
                if (!ended && links[i].result)
                    links[i].result[element] = h;
                ended = ended || links[i].last;
            }
        }
    }
}

struct Variant {
    int key_dim;
    void (*plain)(Launch);
    void (*split)(Launch);
};

const Variant VARIANTS[] = {
    {TILE, correct<PlainProduct, 1>, correct<SplitProduct, 1>},
    {2 * TILE, correct<PlainProduct, 2>, correct<SplitProduct, 2>},
};

} // namespace

cudaError_t load_correction()
{
    return load_kernels({VARIANTS[0].plain, VARIANTS[0].split, VARIANTS[1].plain, VARIANTS[1].split,
                         correct_elements});
}

void run_correction(Queue &queue, const Launch &launch)
{
    if (launch.diagonal)
        return queue.launch(correct_elements, queue.gpu.base.info.processors * 4, THREADS, 0,
                            launch);
    const Variant &variant = variant_for(VARIANTS, launch);
    queue.launch(launch.call.inputs[OP_Q].dtype == RECURD_F32 ? variant.plain : variant.split,
                 queue.gpu.base.info.processors, THREADS, 0, launch);
}

} // namespace recurd

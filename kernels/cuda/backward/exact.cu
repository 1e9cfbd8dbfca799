// The scans and the chunks in fp32, a row at a time: for fp32 inputs, and for the heads that were
// too hard for 16-bit operands. kernels/backward/rows.h has their formulas.
#include "kernels/cuda/backward/entry.cuh"

namespace recurd::gradients
{
namespace
{

constexpr int SCAN_COLUMNS = 32;
constexpr int COLUMN_LANES = 16; // that share a column's channels
constexpr int SCAN_THREADS = SCAN_COLUMNS * COLUMN_LANES;

// The rows that a scan takes between two barriers. Both directions read the state by one key, and
// write what they find by the other.
template <int CHANNELS>
struct ScanRows {
    static constexpr int ROWS = 2048 / CHANNELS;
    struct {
        float4 reader, writer, q, whole, rest;
    } keys[ROWS][CHANNELS / 4];
    float given[ROWS][SCAN_COLUMNS];

    DEVICE void load(const backward_call &call, int first_row, int count, int head,
                     int first_column, bool backwards)
    {
        for (int i = threadIdx.x; i < count * (CHANNELS / 4); i += SCAN_THREADS) {
            const int row = i / (CHANNELS / 4), quad = i % (CHANNELS / 4);
            const terms terms = load_terms(&call, first_row + row, head, 4 * quad);
            auto &to = keys[row][quad];
#pragma unroll
            for (int c = 0; c < 4; c++) {
                const exact_channel channel = exact_channel_of(&call, &terms, c);
                const split_decay decay = split_decay_of(terms.g.at[c]);
                (&to.reader.x)[c] = backwards ? channel.b : channel.a;
                (&to.writer.x)[c] = backwards ? channel.a : channel.b;
                (&to.q.x)[c] = terms.q.at[c];
                (&to.whole.x)[c] = decay.whole;
                (&to.rest.x)[c] = decay.rest;
            }
        }
        for (int i = threadIdx.x; i < count * (SCAN_COLUMNS / 4); i += SCAN_THREADS) {
            const int index = i / (SCAN_COLUMNS / 4), column = i % (SCAN_COLUMNS / 4) * 4;
            const row row = row_at(&call, first_row + index);
            const quad x = quad_load(backwards ? &row.views->d_output : &row.views->v, row.token,
                                     head, first_column + column);
            store_quad(&given[index][column], {x.at[0], x.at[1], x.at[2], x.at[3]});
        }
    }

    // Returns e or its gradient. A lane has every 16th quad of a column.
    template <int QUADS>
    DEVICE float step(const backward_call &call, float4 (&state)[QUADS], int row,
                      bool backwards) const
    {
        const auto *own = &keys[row][threadIdx.x % COLUMN_LANES];
        const float value = given[row][threadIdx.x / COLUMN_LANES];
        const auto add_output = [&] {
#pragma unroll
            for (int j = 0; j < QUADS; j++)
                add_scaled(state[j], own[j * COLUMN_LANES].q, value);
        };
        if (backwards && !call.early_q)
            add_output();
        float4 sums{};
#pragma unroll
        for (int j = 0; j < QUADS; j++)
            add_products(sums, state[j], own[j * COLUMN_LANES].reader);
        const float found = lane_sum<1, COLUMN_LANES>(sum_of(sums)) + (backwards ? 0 : value);
#pragma unroll
        for (int j = 0; j < QUADS; j++) {
            float4 next = scaled(own[j * COLUMN_LANES].writer, found);
            add_products(next, state[j], own[j * COLUMN_LANES].rest);
            add_products(next, state[j], own[j * COLUMN_LANES].whole);
            state[j] = next;
        }
        if (backwards && call.early_q)
            add_output();
        return found;
    }
};

// Behind the tensor cores, a block usually finds that it has nothing to do.
DEVICE bool is_any_exact(const Pass &pass)
{
    const backward_call &call = pass.call;
    bool found = !pass.parts;
    for (int i = threadIdx.x; pass.parts && i < call.sequences * call.shape.value_heads;
         i += blockDim.x)
        found |= call.too_hard[i];
    return __syncthreads_or(found);
}

// 32 columns of one head of one sequence, in one direction.
HOST_DEVICE unsigned count_scans(const backward_call &call)
{
    return 2u * call.sequences * call.shape.value_heads *
           divide_up(call.shape.value_dim, SCAN_COLUMNS);
}

template <int CHANNELS>
DEVICE void run_scan(const Pass &pass, unsigned number, ScanRows<CHANNELS> &staged)
{
    using Rows = ScanRows<CHANNELS>;
    constexpr int QUADS = CHANNELS / 4 / COLUMN_LANES;
    const backward_call &call = pass.call;
    const unsigned bands = divide_up(call.shape.value_dim, SCAN_COLUMNS),
                   matrix = number / 2 / bands;
    const int sequence = matrix / call.shape.value_heads, head = matrix % call.shape.value_heads;
    const int first_column = number / 2 % bands * SCAN_COLUMNS,
              column = first_column + threadIdx.x / COLUMN_LANES;
    const int first_channel = threadIdx.x % COLUMN_LANES * 4;
    const bool backwards = number % 2, has_column = column < call.shape.value_dim;
    if (!pass.is_exact(sequence, head))
        return;

    float4 state[QUADS] = {};
    const auto for_each_element = [&](auto visit) {
        const int64_t first = state_index(&call, sequence, head, 0, column);
        const int stride = call.v_first ? 1 : call.shape.value_dim;
#pragma unroll
        for (int i = 0; i < 4 * QUADS; i++)
            if (const int channel = first_channel + i / 4 * 4 * COLUMN_LANES + i % 4;
                has_column && channel < call.shape.key_dim)
                visit((&state[i / 4].x)[i % 4], first + channel * stride);
    };
    if (const float *start = backwards ? call.d_final : call.initial)
        for_each_element([&](float &x, int64_t index) { x = start[index]; });

    const piece rows = whole_sequence(&call, sequence, call.steps);
    const int first_chunk = first_piece(&call, sequence, call.steps, EXACT_CHUNK_ROWS);
    const int rounds = divide_up(rows.count, Rows::ROWS);
    for (int round = 0; round < rounds; round++) {
        const int first = (backwards ? rounds - 1 - round : round) * Rows::ROWS,
                  count = min(rows.count - first, Rows::ROWS);
        if (has_column &&
            (round == 0 || (first + backwards * Rows::ROWS) % EXACT_CHUNK_ROWS == 0)) {
            float *to = exact_column(&call, first_chunk + first / EXACT_CHUNK_ROWS, head, backwards,
                                     column);
#pragma unroll
            for (int j = 0; j < QUADS; j++)
                if (const int channel = first_channel + j * 4 * COLUMN_LANES;
                    channel < call.parts * PART_CHANNELS)
                    store_quad(to + channel, state[j]);
        }
        __syncthreads();
        staged.load(call, rows.first + first, count, head, first_column, backwards);
        __syncthreads();
#pragma unroll 1
        for (int done = 0; done < count; done++) {
            const int index = backwards ? count - 1 - done : done;
            const float found = staged.step(call, state, index, backwards);
            __syncwarp();
            if (first_channel == 0)
                staged.given[index][threadIdx.x / COLUMN_LANES] = found;
        }
        __syncthreads();
        for (int i = threadIdx.x; i < count * (SCAN_COLUMNS / 4); i += SCAN_THREADS) {
            const int index = i / (SCAN_COLUMNS / 4), at = i % (SCAN_COLUMNS / 4) * 4;
            const row row = row_at(&call, rows.first + first + index);
            const float4 x = load_quad(&staged.given[index][at]);
            if (call.delta)
                quad_store(backwards ? &row.views->exact_d_e : &row.views->exact_e, row.token, head,
                           first_column + at, {x.x, x.y, x.z, x.w});
            if (backwards && row.views->d_e.data != row.views->exact_d_e.data)
                quad_store(&row.views->d_e, row.token, head, first_column + at,
                           {x.x, x.y, x.z, x.w});
        }
    }
    if (backwards && call.d_initial)
        for_each_element([&](float &x, int64_t index) { call.d_initial[index] = x; });
}

template <int CHANNELS>
__global__ void __launch_bounds__(SCAN_THREADS, CHANNELS < 256 ? 2 : 1)
    scan_exactly(const __grid_constant__ Pass pass)
{
    extern __shared__ float4 shared[];
    await_earlier_kernels();
    if (is_any_exact(pass))
        for (unsigned number = blockIdx.x; number < count_scans(pass.call); number += gridDim.x)
            run_scan(pass, number, *reinterpret_cast<ScanRows<CHANNELS> *>(shared));
}

// Behind the tensor cores there are few blocks, which are soon done. Their number is odd, so that
// the same head of every sequence does not fall to the same ones.
template <int CHANNELS>
void queue_scan(Queue &queue, const Pass &pass)
{
    const unsigned scans = count_scans(pass.call), few = (queue.gpu.base.info.processors - 1) | 1;
    launch_large(queue, scan_exactly<CHANNELS>, pass.parts ? std::min(scans, few) : scans,
                 SCAN_THREADS, sizeof(ScanRows<CHANNELS>), pass);
}

constexpr int WARP_ROWS = 16;
constexpr int CHUNK_THREADS = EXACT_CHUNK_ROWS / WARP_ROWS * WARP;
constexpr int STAGED_QUADS = 4; // of columns

// With e and its gradient known, no element of the state depends on another. So a lane takes one
// channel of its warp's 16 rows, and brings the state and its gradient there from the chunk's ends.
struct ExactChunk {
    union {
        exact_channel keys[EXACT_CHUNK_ROWS][WARP];
        channel_sums sums[EXACT_CHUNK_ROWS][WARP];
    };
    struct {
        float4 e, d_e, d_output;
    } values[EXACT_CHUNK_ROWS][STAGED_QUADS];
    float e_do[EXACT_CHUNK_ROWS];

    DEVICE void load_keys(const backward_call &call, piece chunk, int head, int first_channel)
    {
        for (int i = threadIdx.x; i < EXACT_CHUNK_ROWS * WARP / 4; i += CHUNK_THREADS) {
            const int row = i / (WARP / 4), channel = i % (WARP / 4) * 4;
            const terms terms = row < chunk.count ? load_terms(&call, chunk.first + row, head,
                                                               first_channel + channel)
                                                  : ::terms{};
#pragma unroll
            for (int c = 0; c < 4; c++)
                keys[row][channel + c] = exact_channel_of(&call, &terms, c);
        }
    }

    // Two threads take a row. Returns this one's share of e . do.
    DEVICE float load_values(const backward_call &call, piece chunk, int head, int first_column)
    {
        const int index = threadIdx.x / 2;
        const row row = row_at(&call, chunk.first + index);
        float4 products{};
#pragma unroll 1
        for (int j = threadIdx.x % 2; j < STAGED_QUADS; j += 2) {
            const auto load = [&](const view &from) {
                const quad x = index < chunk.count
                                   ? quad_load(&from, row.token, head, first_column + 4 * j)
                                   : quad{};
                return float4{x.at[0], x.at[1], x.at[2], x.at[3]};
            };
            const float4 e = load(row.views->exact_e), d_output = load(row.views->d_output);
            values[index][j] = {e, load(row.views->exact_d_e), d_output};
            add_products(products, e, d_output);
        }
        return sum_of(products);
    }

    // For four columns, given the state before the chunk and the gradient of the one after it.
    DEVICE void sweep(channel_sums (&own)[WARP_ROWS], int first, int count, int j, float4 state,
                      float4 gradient) const
    {
        const auto forwards = [&](int row) {
            const exact_channel key = keys[row][lane_index()];
            state = scaled(state, key.decay);
            add_scaled(state, values[row][j].e, key.b);
        };
        const auto backwards = [&](int row) {
            const exact_channel key = keys[row][lane_index()];
            gradient = scaled(gradient, key.decay);
            add_scaled(gradient, values[row][j].d_e, key.a);
            add_scaled(gradient, values[row][j].d_output, key.q);
        };
        const auto add_dot = [](float &sum, const float4 &a, const float4 &b) {
            sum = fmaf(a.x, b.x, fmaf(a.y, b.y, fmaf(a.z, b.z, fmaf(a.w, b.w, sum))));
        };
        for (int row = 0; row < first; row++)
            forwards(row);
        for (int row = count - 1; row >= first + WARP_ROWS; row--)
            backwards(row);
        float4 before[WARP_ROWS];
#pragma unroll
        for (int i = 0; i < WARP_ROWS; i++) {
            before[i] = state;
            forwards(first + i);
        }
#pragma unroll
        for (int i = WARP_ROWS - 1; i >= 0; i--) {
            add_dot(own[i].s_do, before[i], values[first + i][j].d_output);
            add_dot(own[i].s_de, before[i], values[first + i][j].d_e);
            add_dot(own[i].g_e, gradient, values[first + i][j].e);
            add_dot(own[i].s_g, before[i], gradient);
            backwards(first + i);
        }
    }

    DEVICE void store(const backward_call &call, piece chunk, int head, int first_channel) const
    {
#pragma unroll 1
        for (int i = threadIdx.x; i < EXACT_CHUNK_ROWS * WARP / 4; i += CHUNK_THREADS) {
            const int row = i / (WARP / 4), channel = i % (WARP / 4) * 4;
            const factor_gradients share =
                row < chunk.count
                    ? store_exact_gradients(&call, chunk.first + row, head, first_channel + channel,
                                            &sums[row][channel], e_do[row])
                    : factor_gradients{};
            store_part(call, share, row < chunk.count, chunk.first + row, head,
                       (first_channel + channel) / PART_CHANNELS);
        }
    }

    DEVICE void run(const backward_call &call, int number, piece chunk, int head, int first_channel)
    {
        const int first = threadIdx.x / WARP * WARP_ROWS, channel = first_channel + lane_index();
        const auto end_of_chunk = [&](bool backwards, int column) {
            const auto element = [&](int i) {
                const bool present =
                    column + i < call.shape.value_dim && channel < call.shape.key_dim;
                return present ? exact_column(&call, number, head, backwards, column + i)[channel]
                               : 0;
            };
            return float4{element(0), element(1), element(2), element(3)};
        };
        channel_sums own[WARP_ROWS] = {};
        float product = 0;
        load_keys(call, chunk, head, first_channel);
        for (int column = 0; column < call.shape.value_dim; column += 4 * STAGED_QUADS) {
            product += load_values(call, chunk, head, column);
            __syncthreads();
#pragma unroll 1
            for (int j = 0; j < STAGED_QUADS && first < chunk.count; j++)
                sweep(own, first, chunk.count, j, end_of_chunk(false, column + 4 * j),
                      end_of_chunk(true, column + 4 * j));
            __syncthreads();
        }
        product = lane_sum<1, 2>(product);
        if (threadIdx.x % 2 == 0)
            e_do[threadIdx.x / 2] = product;
#pragma unroll
        for (int i = 0; i < WARP_ROWS; i++)
            sums[first + i][lane_index()] = own[i];
        __syncthreads();
        store(call, chunk, head, first_channel);
        __syncthreads();
    }
};

// Blocks share out the chunks, 32 channels at a time. Heads that are summed follow one another.
__global__ void __launch_bounds__(CHUNK_THREADS, 1)
    differentiate_exact_chunks(const __grid_constant__ Pass pass)
{
    extern __shared__ float4 shared[];
    const backward_call &call = pass.call;
    const int sums = call.shape.value_heads / call.summed_heads,
              bands = divide_up(call.shape.key_dim, WARP);
    await_earlier_kernels();
    if (!is_any_exact(pass))
        return;
    const unsigned chunks = count_chunks(call, EXACT_CHUNK_ROWS);
    for (int64_t item = blockIdx.x; item < int64_t(chunks) * bands * sums; item += gridDim.x) {
        const unsigned outer = item / bands;
        const int number = outer % chunks, first = outer / chunks * call.summed_heads;
        const piece chunk = find_piece(&call, number, call.steps, EXACT_CHUNK_ROWS);
        if (chunk.count > 0 && pass.is_exact(chunk.sequence, first))
            for (int head = first; head < first + call.summed_heads; head++)
                reinterpret_cast<ExactChunk *>(shared)->run(call, number, chunk, head,
                                                            item % bands * WARP);
    }
}

} // namespace

void differentiate_exactly(Queue &queue, const Pass &pass)
{
    const int key_dim = pass.call.shape.key_dim;
    (key_dim <= 64    ? queue_scan<64>
     : key_dim <= 128 ? queue_scan<128>
                      : queue_scan<256>)(queue, pass);
    launch_large(queue, differentiate_exact_chunks, queue.gpu.base.info.processors, CHUNK_THREADS,
                 sizeof(ExactChunk), pass);
}

} // namespace recurd::gradients

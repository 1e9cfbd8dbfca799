// The two scans of blocks.cuh, which do not depend on each other and share a launch. A warp holds
// 16 columns of the state or of its gradient, transposed, in accumulators.
//
// Where few sequences would leave the card idle, each is cut into segments. A segment maps the
// state by S_end = M S_start + N, and its gradient by dS_start = M' dS_end + N_d. A first launch
// finds N and N_d by scanning from zero, and M by scanning from the identity with no values. The
// correction chains them in fp32, and every segment then runs from its true start.
#include "kernels/cuda/backward/blocks.cuh"

namespace recurd::gradients
{
namespace
{

// What a block's warps scan. The slices of a cut come in this order.
enum Scanned {
    STATE,
    GRADIENT,
    MAP
};

constexpr int BAND_SLICES = THREADS / WARP;
constexpr int VALUE_PITCH =
    BAND_SLICES * BLOCK * 2 + 16; // bytes; the padding spreads rows over banks

template <int PARTS>
struct Stage {
    static constexpr int COUNT = PARTS == 16 ? 3 : PARTS == 8 ? 4 : 6;
    alignas(16) char record[Record{PARTS, true}.bytes()];
    alignas(16) char values[BLOCK][VALUE_PITCH];
};

// A column of a segment's N, N_d or M. The correction replaces the first two by the segment's
// starts.
DEVICE float *cut_column(const Pass &pass, int matrix, int segment, int scanned, int column)
{
    const int64_t first =
        (int64_t(matrix) * pass.segments + segment) * (2 * pass.slices + pass.parts);
    return pass.cuts + ((first + scanned * pass.slices) * BLOCK + column) * pass.parts * BLOCK;
}

template <int PARTS>
class Scan
{
  public:
    DEVICE Scan(const Pass &pass, bool summarises)
        : pass(pass), call(pass.call), layout{PARTS, pass.call.delta}, summarises(summarises)
    {
        const unsigned bands = divide_up(pass.slices, BAND_SLICES),
                       all = 2 * bands + (summarises ? PARTS / BAND_SLICES : 0);
        const unsigned band = blockIdx.x % all, outer = blockIdx.x / all;
        scanned = min(band / bands, unsigned(MAP));
        first_column = (band - scanned * bands) * BAND_SLICES * BLOCK;
        slice = first_column / BLOCK + warp_index();
        backwards = scanned == GRADIENT;
        segment = outer % pass.segments;
        matrix = outer / pass.segments;
        sequence = matrix / call.shape.value_heads;
        head = matrix % call.shape.value_heads;
    }

    DEVICE void run(Stage<PARTS> *stages)
    {
        constexpr int AHEAD = Stage<PARTS>::COUNT - 1;
        if (pass.is_exact(sequence, head))
            return;
        rows = whole_sequence(&call, sequence, call.steps);
        first_chunk = first_piece(&call, sequence, call.steps, CHUNK_ROWS);
        const int share =
            divide_up(divide_up(rows.count, CHUNK_ROWS), pass.segments) * CHUNK_BLOCKS;
        const int first = segment * share, count = min(share, divide_up(rows.count, BLOCK) - first);
        const auto block_at = [&](int done) {
            return first + (backwards ? count - 1 - done : done);
        };
        const bool has_columns = scanned == MAP || slice < pass.slices;
#pragma unroll 1
        for (int done = -AHEAD; done < max(count, 0); done++) {
            if (done >= 0) {
                await_groups_but<AHEAD - 1>();
                __syncthreads();
            }
            if (done + AHEAD < count)
                fetch(stages[(done + AHEAD) % Stage<PARTS>::COUNT], block_at(done + AHEAD));
            commit_copies();
            if (done == -1 && has_columns)
                start();
            if (done >= 0 && has_columns)
                step(stages[done % Stage<PARTS>::COUNT], block_at(done), done == 0);
        }
        if (has_columns)
            finish();
    }

  private:
    // Visits the lane's elements that lie within K and V, with their place in a matrix.
    template <class Visit>
    DEVICE void for_each_element(int channel_stride, int column_stride, Visit visit)
    {
        const int columns = scanned == MAP ? call.shape.key_dim : call.shape.value_dim;
#pragma unroll
        for (int part = 0; part < PARTS; part++)
#pragma unroll
            for (int i = 0; i < 8; i++) {
                const int channel = part * BLOCK + channel_of_column(fragment_column(i)),
                          column = slice * BLOCK + fragment_row(i);
                if (channel < call.shape.key_dim && column < columns)
                    visit(state[part][i], channel * channel_stride + column * column_stride);
            }
    }

    // A matrix in a cut, or among the caller's states.
    template <class Float, class Visit>
    DEVICE void for_each_in(bool in_cut, Float *states, Visit visit)
    {
        if (!in_cut && !states)
            return;
        Float *first = in_cut ? cut_column(pass, matrix, segment, scanned, 0)
                              : states + state_index(&call, sequence, head, 0, 0);
        for_each_element(in_cut || call.v_first ? 1 : call.shape.value_dim,
                         in_cut         ? PARTS * BLOCK
                         : call.v_first ? call.shape.key_dim
                                        : 1,
                         [&](float &x, int index) { visit(x, first[index]); });
    }

    DEVICE void start()
    {
        if (scanned == MAP)
            for_each_element(1, -1, [](float &x, int off_diagonal) { x = off_diagonal == 0; });
        else if (!summarises)
            for_each_in(pass.segments > 1, backwards ? call.d_final : call.initial,
                        [](float &x, float from) { x = from; });
    }

    DEVICE void finish()
    {
        if (summarises || (backwards && segment == 0))
            for_each_in(summarises, call.d_initial, [](float x, float &to) { to = x; });
    }

    DEVICE void fetch(Stage<PARTS> &stage, int block) const
    {
        const char *record =
            layout.find(pass, first_chunk + block / CHUNK_BLOCKS, head, block % CHUNK_BLOCKS) +
            threadIdx.x * 16;
        const uint32_t to = shared_address(stage.record) + threadIdx.x * 16;
        const int left = (backwards ? layout.bytes() : layout.q()) - threadIdx.x * 16;
#pragma unroll
        for (int offset = 0; offset < int(sizeof stage.record); offset += THREADS * 16)
            if (offset < left)
                copy_async<16>(to + offset, record + offset);

        const int index = block * BLOCK + threadIdx.x / 8,
                  column = first_column + threadIdx.x % 8 * 8;
        const row row = row_at(&call, rows.first + index);
        const view &values = backwards ? row.views->d_output : row.views->v;
        const bool present = scanned != MAP && index < rows.count && column < values.width;
        copy_async<16>(shared_address(&stage.values[threadIdx.x / 8][threadIdx.x % 8 * 16]),
                       present ? view_address(&values, row.token, head, column) : record, present);
    }

    // E or dE, which has the rows as its columns.
    DEVICE void store_found(const Fragment &found, int block) const
    {
        const Fragment by_row = transposed(found);
        const int column = slice * BLOCK + fragment_column(0);
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const int index = block * BLOCK + fragment_row(2 * i);
            const row row = row_at(&call, rows.first + index);
            const view &values = backwards ? row.views->d_e : row.views->e;
            uint32_t *to =
                reinterpret_cast<uint32_t *>(view_address(&values, row.token, head, column));
            if (index < rows.count && column < values.width)
                to[0] = by_row.pairs[i];
            if (index < rows.count && column + 8 < values.width)
                to[4] = by_row.pairs[2 + i];
        }
    }

    DEVICE void step(Stage<PARTS> &stage, int block, bool is_first)
    {
        const auto tile = [&](int offset, int part = 0) {
            return items_at<Tile>(stage.record, offset)[part].in_shared();
        };
        const bool reads = backwards || layout.delta;
        const Fragment given =
            BlockAddress{shared_address(
                             &stage.values[lane_index() % BLOCK]
                                          [(slice % BAND_SLICES * 2 + lane_index() / BLOCK) * 16])}
                .load_transposed();
        Fragment packed[PARTS];
#pragma unroll
        for (int part = 0; part < PARTS; part++)
            packed[part] = pack_floats<bf16>(state[part]);

        float sums[2][8] = {}; // two, to halve the chain of products
        if (backwards)
            multiply(sums[1], given, tile(Record::P).load_transposed());
        else
#pragma unroll
            for (int i = 0; i < 8; i++)
                sums[1][i] = element_of<bf16>(given, i);
        if (reads)
#pragma unroll
            for (int part = 0; part < PARTS; part++)
                multiply(sums[part % 2], packed[part],
                         tile(backwards ? layout.b() : layout.a(), part).load());

        if (!summarises && (is_first || (block + backwards) % CHUNK_BLOCKS == 0)) {
            Tile *to =
                state_tiles(pass, first_chunk + block / CHUNK_BLOCKS, head, backwards, slice);
#pragma unroll
            for (int part = 0; part < PARTS; part++)
                to[part].write(packed[part]);
        }
#pragma unroll
        for (int part = 0; part < PARTS; part++) {
            const float4 decays =
                items_at<float4>(stage.record, Record::DECAYS)[part * 4 + lane_index() % 4];
#pragma unroll
            for (int i = 0; i < 8; i++)
                state[part][i] *= (&decays.x)[i % 2 + i / 4 * 2];
        }

        Fragment found = pack_block<bf16>([&](int i) { return sums[0][i] + sums[1][i]; });
        float solved[8] = {};
        if (layout.delta)
            multiply(solved, found,
                     backwards ? tile(Record::T).load_transposed() : tile(Record::T).load());
        if (backwards)
#pragma unroll
            for (int part = 0; part < PARTS; part++)
                multiply(state[part], given, tile(layout.q(), part).load_transposed());
        if (layout.delta)
            found = pack_floats<bf16>(solved);
        if (!backwards || layout.delta)
#pragma unroll
            for (int part = 0; part < PARTS; part++)
                multiply(state[part], found,
                         tile(backwards ? layout.a() : layout.b(), part).load_transposed());
        if (reads && !summarises)
            store_found(found, block);
    }

    const Pass &pass;
    const backward_call &call;
    const Record layout;
    const bool summarises;
    bool backwards;
    int scanned, matrix, sequence, head, segment, first_column, slice, first_chunk;
    piece rows;
    float state[PARTS][8] = {};
};

template <int PARTS>
__global__ void __launch_bounds__(THREADS, PARTS == 16 ? 1 : 3)
    scan(const __grid_constant__ Pass pass, bool summarises)
{
    extern __shared__ float4 shared[];
    Scan<PARTS> scan(pass, summarises);
    await_earlier_kernels();
    scan.run(reinterpret_cast<Stage<PARTS> *>(shared));
}

constexpr int CORRECTED_COLUMNS = 4;

// A block chains four columns of one head in one direction, a channel to a thread.
__global__ void __launch_bounds__(OP_MAX_HEAD_DIM) correct(const __grid_constant__ Pass pass)
{
    __shared__ float4 carried[OP_MAX_HEAD_DIM];
    const backward_call &call = pass.call;
    const unsigned bands = divide_up(call.shape.value_dim, CORRECTED_COLUMNS),
                   matrix = blockIdx.x / 2 / bands;
    const int sequence = matrix / call.shape.value_heads, head = matrix % call.shape.value_heads;
    const int first_column = blockIdx.x / 2 % bands * CORRECTED_COLUMNS, channel = threadIdx.x,
              pitch = pass.parts * BLOCK;
    const int columns = channel < call.shape.key_dim ? call.shape.value_dim - first_column : 0;
    const bool backwards = blockIdx.x % 2;
    await_earlier_kernels();
    if (pass.is_exact(sequence, head))
        return;
    const float *start = backwards ? call.d_final : call.initial;
    float4 own{};
#pragma unroll
    for (int j = 0; j < CORRECTED_COLUMNS; j++)
        if (start && j < columns)
            (&own.x)[j] = start[state_index(&call, sequence, head, channel, first_column + j)];
    for (int done = 0; done < pass.segments; done++) {
        const int segment = backwards ? pass.segments - 1 - done : done;
        float *cut = cut_column(pass, matrix, segment, backwards, first_column) + channel;
        __syncthreads();
        carried[channel] = own;
        __syncthreads();
#pragma unroll
        for (int j = 0; j < CORRECTED_COLUMNS; j++)
            if (j < columns) {
                const float added = cut[j * pitch];
                cut[j * pitch] = (&own.x)[j];
                (&own.x)[j] = added;
            }
        if (columns == 0 || done + 1 == pass.segments)
            continue;
        const float *map =
            cut_column(pass, matrix, segment, MAP, 0) + channel * (backwards ? pitch : 1);
#pragma unroll 32
        for (int other = 0; other < call.shape.key_dim; other++)
            add_scaled(own, carried[other], map[other * (backwards ? 1 : pitch)]);
    }
}

template <int PARTS>
void queue_scans(Queue &queue, const Pass &pass)
{
    constexpr size_t BYTES = Stage<PARTS>::COUNT * sizeof(Stage<PARTS>);
    const op_shape &shape = pass.call.shape;
    const unsigned matrices = pass.call.sequences * shape.value_heads,
                   bands = 2 * divide_up(pass.slices, BAND_SLICES);
    if (pass.segments > 1) {
        launch_large(queue, scan<PARTS>, matrices * pass.segments * (bands + PARTS / BAND_SLICES),
                     THREADS, BYTES, pass, true);
        queue.launch(correct, matrices * 2 * divide_up(shape.value_dim, CORRECTED_COLUMNS),
                     PARTS * BLOCK, 0, pass);
    }
    launch_large(queue, scan<PARTS>, matrices * pass.segments * bands, THREADS, BYTES, pass, false);
}

} // namespace

void scan_blocks(Queue &queue, const Pass &pass)
{
    (pass.parts == 4   ? queue_scans<4>
     : pass.parts == 8 ? queue_scans<8>
                       : queue_scans<16>)(queue, pass);
}

} // namespace recurd::gradients

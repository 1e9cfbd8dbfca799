// The scans of blocks.cuh, a block of 16 rows at a time.
#include "kernels/cuda/backward/blocks.cuh"
#include "kernels/cuda/backward/segment.cuh"

namespace recurd::gradients
{
namespace
{

constexpr int VALUE_PITCH = BAND_SLICES * BLOCK * 2 + 16; // bytes; the padding spreads the banks

template <int PARTS>
struct Stage {
    static constexpr int COUNT = PARTS == 16 ? 3 : PARTS == 8 ? 4 : 6;
    alignas(16) char record[Record{PARTS, true}.bytes()];
    alignas(16) char values[BLOCK][VALUE_PITCH];
};

template <int PARTS, bool BACKWARDS, bool DELTA>
class Scan
{
  public:
    DEVICE explicit Scan(Segment<PARTS, true> &segment)
        : segment(segment), call(segment.call), blocks(divide_up(segment.rows.count, BLOCK)),
          records(Record{PARTS, DELTA}.find(segment.pass, segment.first_chunk, segment.head, 0) +
                  threadIdx.x * 16)
    {
    }

    // A step's copies and stores come last and have no branch, so that the compiler can work out
    // their addresses between its products. Past the end, the last block is fetched again.
    DEVICE void run(Stage<PARTS> *stages)
    {
        constexpr unsigned COUNT = Stage<PARTS>::COUNT;
        const auto fetch_ahead = [&](int done) {
            fetch(stages[done % COUNT], block_at(min(done, blocks - 1)));
            commit_copies();
        };
        if (blocks == 0)
            return;
#pragma unroll 1
        for (int done = 0; done < int(COUNT) - 1; done++)
            fetch_ahead(done);
#pragma unroll 1
        for (int done = 0; done < blocks; done++) {
            await_groups_but<COUNT - 2>();
            __syncthreads();
            step(stages[done % COUNT], block_at(done), done == 0,
                 [&] { fetch_ahead(done + COUNT - 1); });
        }
        await_copies();
    }

  private:
    static constexpr int B = Record{PARTS, DELTA}.b(), A = Record{PARTS, DELTA}.a(),
                         Q = Record{PARTS, DELTA}.q(), BYTES = Record{PARTS, DELTA}.bytes();

    DEVICE unsigned block_at(int done) const
    {
        return BACKWARDS ? blocks - 1 - done : done;
    }

    DEVICE void fetch(Stage<PARTS> &stage, unsigned block) const
    {
        const unsigned passed =
            block / CHUNK_BLOCKS * call.shape.value_heads * CHUNK_BLOCKS + block % CHUNK_BLOCKS;
        const char *record = records + uint64_t(passed) * BYTES;
        const uint32_t to = shared_address(stage.record) + threadIdx.x * 16;
        constexpr int NEEDED = BACKWARDS ? BYTES : Q;
#pragma unroll
        for (int offset = 0; offset < NEEDED; offset += THREADS * 16)
            if (offset + THREADS * 16 <= NEEDED || offset + threadIdx.x * 16 < NEEDED)
                copy_async<16>(to + offset, record + offset);

        const int index = block * BLOCK + threadIdx.x / 8,
                  column = segment.first_column + threadIdx.x % 8 * 8;
        const row row = row_at(&call, segment.rows.first + index);
        const view values = plain_view(BACKWARDS ? &row.views->d_output : &row.views->v, true);
        copy_async<16>(shared_address(&stage.values[threadIdx.x / 8][threadIdx.x % 8 * 16]),
                       view_address(&values, row.token, segment.head, column),
                       segment.scanned != MAP && index < segment.rows.count &&
                           column < values.width);
    }

    // E or dE, through the warp's own columns of `values`, so that a lane stores 16 bytes.
    DEVICE void store_found(const Fragment &found, BlockAddress own, unsigned block) const
    {
        own.store_transposed(found);
        __syncwarp();
        const int index = block * BLOCK + lane_index() % BLOCK,
                  column = segment.slice * BLOCK + lane_index() / BLOCK * 8;
        const row row = row_at(&call, segment.rows.first + index);
        const view values = plain_view(BACKWARDS ? &row.views->d_e : &row.views->e, true);
        uint4 *to = opaque(
            reinterpret_cast<uint4 *>(view_address(&values, row.token, segment.head, column)));
        const uint4 bits = shared_at<uint4>(own.own);
        if (!segment.summarises & (index < segment.rows.count) & (column < values.width))
            __stcg(to, bits);
    }

    // At the start of a chunk, in the scan's direction.
    DEVICE void keep(const Fragment (&packed)[PARTS], int chunk) const
    {
        if (segment.summarises || segment.slice >= segment.pass.slices)
            return;
        Tile *to = state_tiles(segment.pass, segment.first_chunk + chunk, segment.head, BACKWARDS,
                               segment.slice);
#pragma unroll
        for (int part = 0; part < PARTS; part++)
            to[part].write(packed[part]);
    }

    template <class Fetch>
    DEVICE void step(Stage<PARTS> &stage, unsigned block, bool is_first, Fetch fetch_next)
    {
        auto &state = segment.state;
        const auto tile = [&](int offset, int part = 0) {
            return &items_at<Tile>(stage.record, offset)[part];
        };
        const bool reads = BACKWARDS || DELTA;
        const auto values = [&](int lane) {
            return BlockAddress{shared_address(
                &stage
                     .values[lane % BLOCK][(segment.slice % BAND_SLICES * 2 + lane / BLOCK) * 16])};
        };
        const Fragment given = swap_quarters(values(swapped_lane()).load_transposed());
        Fragment packed[PARTS];
#pragma unroll
        for (int part = 0; part < PARTS; part++)
            packed[part] = pack_floats<bf16>(state[part]);
        if (is_first || (block + BACKWARDS) % CHUNK_BLOCKS == 0)
            keep(packed, block / CHUNK_BLOCKS);

        float sums[2][8] = {}; // two, to halve the chain of products
        if (BACKWARDS)
            multiply(sums[1], given, tile(Record::P)->in_shared().load_transposed());
        else
#pragma unroll
            for (int i = 0; i < 8; i++)
                sums[1][i] = element_of<bf16>(given, i);
        if (reads)
#pragma unroll
            for (int part = 0; part < PARTS; part++)
                multiply(sums[part % 2], packed[part],
                         tile(BACKWARDS ? B : A, part)->load_for_right());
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
        if (DELTA)
            multiply(solved, found,
                     BACKWARDS ? tile(Record::T)->in_shared().load_transposed()
                               : tile(Record::T)->load_for_right());
        if (BACKWARDS)
#pragma unroll
            for (int part = 0; part < PARTS; part++)
                multiply(state[part], given, tile(Q, part)->in_shared().load_transposed());
        if (DELTA)
            found = pack_floats<bf16>(solved);
        if (!BACKWARDS || DELTA)
#pragma unroll
            for (int part = 0; part < PARTS; part++)
                multiply(state[part], found,
                         tile(BACKWARDS ? A : B, part)->in_shared().load_transposed());
        fetch_next();
        if (reads)
            store_found(found, values(lane_index()), block);
    }

    Segment<PARTS, true> &segment;
    const backward_call &call;
    const int blocks;
    const char *records; // this thread's first bytes of the segment's
};

template <int PARTS>
__global__ void __launch_bounds__(THREADS, PARTS == 16 ? 1 : 3)
    scan(const __grid_constant__ Pass pass, bool summarises)
{
    extern __shared__ float4 shared[];
    Segment<PARTS, true> segment(pass, summarises);
    auto *stages = reinterpret_cast<Stage<PARTS> *>(shared);
    segment.start();
    if (segment.backwards && pass.call.delta)
        Scan<PARTS, true, true>(segment).run(stages);
    else if (segment.backwards)
        Scan<PARTS, true, false>(segment).run(stages);
    else if (pass.call.delta)
        Scan<PARTS, false, true>(segment).run(stages);
    else
        Scan<PARTS, false, false>(segment).run(stages);
    segment.finish();
}

template <int PARTS>
void scan_parts(Queue &queue, const Pass &pass)
{
    queue_scans(queue, pass, [&](int blocks, bool summarises) {
        launch_large(queue, scan<PARTS>, blocks, THREADS,
                     Stage<PARTS>::COUNT * sizeof(Stage<PARTS>), pass, summarises);
    });
}

} // namespace

void scan_blocks(Queue &queue, const Pass &pass)
{
    (pass.parts == 4   ? scan_parts<4>
     : pass.parts == 8 ? scan_parts<8>
                       : scan_parts<16>)(queue, pass);
}

} // namespace recurd::gradients

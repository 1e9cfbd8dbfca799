// The last line of blocks.cuh's formulas, and from it the gradients of q, a, b and g. Chunks do not
// depend on one another, nor do channels: a warp takes one part of one chunk and head. Its
// fragments have the channels as their rows.
//
// First it goes through V, 16 columns at a time, and carries the state forwards and its gradient
// backwards over the chunk's four blocks. Then it takes the blocks in turn, level by level.
#include "kernels/cuda/backward/blocks.cuh"
#include "kernels/cuda/backward/margins.cuh"

namespace recurd::gradients
{
namespace
{

constexpr int WARPS = THREADS / WARP;

// 64 columns of all that has them.
struct Band {
    Panel e, d_e, d_output;
    Tile ends[2][Panel::BLOCKS][WARPS]; // the state before the chunk, and the gradient after it
};

// Turns fp32 blocks from a lane's two quads to fragments that have the channels as rows, and back.
struct Turntable {
    static constexpr int TENSORS = SIDES + 1, GATES = SIDES;
    alignas(16) float cells[TENSORS][BLOCK][BLOCK + 4];

    DEVICE float4 &own_quad(int tensor, int i)
    {
        return reinterpret_cast<float4 &>(cells[tensor][fragment_row(2 * i)][lane_index() % 4 * 4]);
    }

    // A fragment's elements `index` and `index + 2`.
    DEVICE float2 &own_pair(int tensor, int index)
    {
        return reinterpret_cast<float2 &>(
            cells[tensor][fragment_column(index)][lane_index() / 4 * 2]);
    }

    DEVICE void put(int tensor, int i, const quad &x)
    {
        own_quad(tensor, i) = {x.at[0], x.at[1], x.at[2], x.at[3]};
    }

    DEVICE quad get(int tensor, int i)
    {
        const float4 x = own_quad(tensor, i);
        return {x.x, x.y, x.z, x.w};
    }

    DEVICE void get_fragment(int tensor, float (&x)[8])
    {
#pragma unroll
        for (const int i : {0, 1, 4, 5}) {
            const float2 pair = own_pair(tensor, i);
            x[i] = pair.x;
            x[i + 2] = pair.y;
        }
    }

    DEVICE void put_fragment(int tensor, const float (&x)[8])
    {
#pragma unroll
        for (const int i : {0, 1, 4, 5})
            own_pair(tensor, i) = {x[i], x[i + 2]};
    }
};

// What the sweeps leave for the blocks.
struct Swept {
    float4 ends[CHUNK_BLOCKS][SIDES][2][THREADS]; // dQ~, dA~ and dB^
    float2 through[CHUNK_BLOCKS][THREADS]; // what passes a whole block adds to each gate's gradient
    Tile pairs[CHUNK_BLOCKS][WRITE_KEY];   // dP and dN
    Turntable turntables[WARPS];
};

union Shared {
    Band bands[2];
    Swept swept;
};

struct Place : ChunkHeads {
    int part;
};

template <bool DELTA>
DEVICE void fetch_band(const Pass &pass, const Place &place, int index, Band &band)
{
    const int unit = threadIdx.x % 8, column = index * Panel::SIDE + unit * 8;
#pragma unroll
    for (int at = threadIdx.x / 8; at < CHUNK_ROWS; at += THREADS / 8) {
        const row row = row_at(&pass.call, place.chunk.first + at);
        const auto fetch = [&](Panel &to, const view &given) {
            const view from = plain_view(&given, true);
            const bool present = at < place.chunk.count && column < from.width;
            copy_async<16>(shared_address(&to.unit(at, unit)),
                           view_address(&from, row.token, place.head, column), present);
        };
        fetch(band.e, row.views->e);
        fetch(band.d_output, row.views->d_output);
        if (DELTA)
            fetch(band.d_e, row.views->d_e);
    }
#pragma unroll
    for (int i = 0; i < 2 * Panel::BLOCKS; i++)
        if (const int slice = index * Panel::BLOCKS + i / 2; slice < pass.slices)
            copy_async<16>(
                band.ends[i % 2][i / 2][place.part % WARPS].in_shared().own,
                reinterpret_cast<const uint4 *>(
                    state_tiles(pass, place.number, place.head, i % 2, slice) + place.part) +
                    lane_index());
}

template <bool DELTA>
class Sweeps
{
  public:
    DEVICE Sweeps(const Pass &pass, const Place &place) : warp(place.part % WARPS)
    {
        const Record layout{pass.parts, DELTA};
#pragma unroll
        for (int block = 0; block < CHUNK_BLOCKS; block++) {
            char *record = layout.find(pass, place.number, place.head, block);
            const auto read = [&](int offset) {
                return items_at<Tile>(record, offset)[place.part].read();
            };
            const float *decay = items_at<float>(record, Record::DECAYS) + place.part * BLOCK +
                                 lane_index() / 8 * 4 + lane_index() / 4 % 2;
            decays[block][0] = decay[0];
            decays[block][1] = decay[2];
            keys[block][QUERY] = block > 0 ? read(layout.q()) : Fragment{};
            keys[block][DELTA_KEY] = block > 0 && DELTA ? read(layout.a()) : Fragment{};
            keys[block][WRITE_KEY] = block < CHUNK_BLOCKS - 1 ? read(layout.b()) : Fragment{};
        }
#pragma unroll
        for (int block = 1; block < CHUNK_BLOCKS; block++)
            for (Fragment *key :
                 {&keys[block][QUERY], &keys[block][DELTA_KEY], &keys[block - 1][WRITE_KEY]})
                if (DELTA || key != &keys[block][DELTA_KEY])
                    *key = transposed(*key);
    }

    DEVICE void take(const Band &band, int slice)
    {
        Fragment states[CHUNK_BLOCKS],
            gradient = band.ends[1][slice][warp].in_shared().load_transposed();
        float carried[8];
        const auto start_from = [&](const Fragment &end) {
#pragma unroll
            for (int i = 0; i < 8; i++)
                carried[i] = element_of<bf16>(end, i);
        };
        const auto decay = [&](int block) {
#pragma unroll
            for (int i = 0; i < 8; i++)
                carried[i] *= decays[block][i / 2 % 2];
        };
        start_from(states[0] = band.ends[0][slice][warp].in_shared().load_transposed());
#pragma unroll
        for (int block = 0; block < CHUNK_BLOCKS; block++) {
            if (block + 1 < CHUNK_BLOCKS) {
                decay(block);
                multiply(carried, keys[block][WRITE_KEY],
                         band.e.block(block, slice).load_transposed());
            }
            multiply(ends[block][QUERY], states[block], band.d_output.block(block, slice).load());
            if (DELTA) {
                const Fragment d_e = band.d_e.block(block, slice).load();
                multiply(ends[block][DELTA_KEY], states[block], d_e);
                if (block == 0)
                    add_squares(found_squares, d_e);
            }
            if (block + 1 < CHUNK_BLOCKS)
                states[block + 1] = pack_floats<bf16>(carried);
        }
        start_from(gradient);
#pragma unroll
        for (int block = CHUNK_BLOCKS - 1; block >= 0; block--) {
#pragma unroll
            for (int i = 0; i < 8; i++)
                through[block][i / 2 % 2] += carried[i] * element_of<bf16>(states[block], i);
            if (DELTA && block == 0)
#pragma unroll
                for (int i = 0; i < 8; i++)
                    gradient_squares[i / 2 % 2] += carried[i] * carried[i];
            if (block > 0) {
                decay(block);
                multiply(carried, keys[block][QUERY],
                         band.d_output.block(block, slice).load_transposed());
                if (DELTA)
                    multiply(carried, keys[block][DELTA_KEY],
                             band.d_e.block(block, slice).load_transposed());
            }
            multiply(ends[block][WRITE_KEY], gradient, band.e.block(block, slice).load());
            gradient = pack_floats<bf16>(carried);
        }

        // These have no channels, so each warp finds those of one block.
        const Fragment e = band.e.block(warp, slice).load();
        multiply(pairs[QUERY], band.d_output.block(warp, slice).load(), e);
        if (DELTA)
            multiply(pairs[DELTA_KEY], band.d_e.block(warp, slice).load(), e);
    }

    // The part's share of ROUNDING, as the first block has it. dE comes from the products of B^ and
    // dS, each of which is off by about 0.002, whatever their sum. The ratios of squares that are
    // allowed keep v's gradient below two thirds of its bound.
    DEVICE float margin(const backward_call &call) const
    {
        const float allowed = call.inputs[OP_Q].dtype == RECURD_BF16 ? 24 : 8;
        float key_squares[2] = {};
        add_squares(key_squares, keys[0][WRITE_KEY]);
        float margin = 0;
#pragma unroll
        for (int i = 0; i < 2; i++)
            margin += allowed / call.parts * found_squares[i] -
                      lane_sum<1, 4>(key_squares[i]) * gradient_squares[i];
        return lane_sum(margin);
    }

    DEVICE void store(Swept &swept) const
    {
#pragma unroll
        for (int block = 0; block < CHUNK_BLOCKS; block++) {
#pragma unroll
            for (int i = 0; i < 2 * SIDES; i++)
                if (const float *x = ends[block][i / 2] + i % 2 * 4; DELTA || i / 2 != DELTA_KEY)
                    swept.ends[block][i / 2][i % 2][threadIdx.x] = {x[0], x[1], x[2], x[3]};
            const auto total = [&](int i) {
                return decays[block][i] * lane_sum<1, 4>(through[block][i]);
            };
            swept.through[block][threadIdx.x] = {total(0), total(1)};
        }
#pragma unroll
        for (int side = 0; side < 1 + DELTA; side++)
            swept.pairs[warp][side].write(pack_floats<bf16>(pairs[side]));
    }

  private:
    // For each of the lane's two rows.
    DEVICE static void add_squares(float (&sums)[2], const Fragment &block)
    {
#pragma unroll
        for (int i = 0; i < 8; i++)
            sums[i / 2 % 2] += element_of<bf16>(block, i) * element_of<bf16>(block, i);
    }

    const int warp;
    Fragment keys[CHUNK_BLOCKS][SIDES]; // Q~, A~ and B^
    float decays[CHUNK_BLOCKS][2];
    float ends[CHUNK_BLOCKS][SIDES][8] = {};
    float through[CHUNK_BLOCKS][2] = {};
    float pairs[WRITE_KEY][8] = {};
    float found_squares[2] = {}, gradient_squares[2] = {}; // of dE and dS, in the first block
};

DEVICE Fragment masked(Fragment block, const Fragment &mask)
{
#pragma unroll
    for (int i = 0; i < 4; i++)
        block.pairs[i] &= mask.pairs[i];
    return block;
}

// From a block's terms on the turntable to their gradients there.
template <bool DELTA>
DEVICE void differentiate_block(const Spans *spans, const Swept &swept, int block,
                                Turntable &turntable)
{
    float keys[SIDES][8], gates[8], d_keys[SIDES][8] = {}, d_gates[8];
    const auto for_each_side = [](auto visit) {
#pragma unroll
        for (int side = 0; side < SIDES; side++)
            if (DELTA || side != DELTA_KEY)
                visit(side);
    };
    for_each_side([&](int side) { turntable.get_fragment(side, keys[side]); });
    turntable.get_fragment(Turntable::GATES, gates);
    const float2 through = swept.through[block][threadIdx.x];
#pragma unroll
    for (int i = 0; i < 8; i++) {
        gates[i] = gate_log2(gates[i]);
        d_gates[i] = i & 2 ? through.y : through.x;
    }
    const Split split(gates);
    const auto logs = [&](int level, int side, float(&x)[8]) {
        const Fragment span = spans[level].span(side, false);
        multiply(x, split.low, span);
        multiply(x, split.high, span);
    };

    for_each_side([&](int side) {
        const float4 halves[] = {swept.ends[block][side][0][threadIdx.x],
                                 swept.ends[block][side][1][threadIdx.x]};
        float x[8] = {};
        logs(ENDS, side, x);
#pragma unroll
        for (int i = 0; i < 8; i++)
            d_keys[side][i] = fast_exp2(x[i]) * (&halves[i / 4].x)[i % 4];
        multiply(d_gates, pack_block<bf16>([&](int i) { return keys[side][i] * d_keys[side][i]; }),
                 spans[ENDS].span(side, true));
    });

    for_each_level<DELTA>(logs, [&](int level, const float(&factors)[SIDES][8]) {
        Fragment weighted[SIDES];
        float d_weighted[SIDES][8] = {};
        for_each_side([&](int side) {
            weighted[side] =
                pack_block<bf16>([&](int i) { return keys[side][i] * factors[side][i]; });
        });
#pragma unroll
        for (int side = 0; side < 1 + DELTA; side++) {
            const BlockAddress pairs = swept.pairs[block][side].in_shared();
            multiply(d_weighted[side], weighted[WRITE_KEY],
                     masked(pairs.load(), spans[level].mask(side, false)));
            multiply(d_weighted[WRITE_KEY], weighted[side],
                     masked(pairs.load_transposed(), spans[level].mask(side, true)));
        }
        // A pair's two sides cancel in the gates that are not between them. They do so closely
        // because both come from the same rounded operands, and are kept to 16 bits.
        for_each_side([&](int side) {
            float d_logs[8];
#pragma unroll
            for (int i = 0; i < 8; i++) {
                d_keys[side][i] += factors[side][i] * d_weighted[side][i];
                d_logs[i] = element_of<bf16>(weighted[side], i) * d_weighted[side][i];
            }
            const Split terms(d_logs);
            const Fragment span = spans[level].span(side, true);
            multiply(d_gates, terms.low, span);
            multiply(d_gates, terms.high, span);
        });
    });
    for_each_side([&](int side) { turntable.put_fragment(side, d_keys[side]); });
    turntable.put_fragment(Turntable::GATES, d_gates);
}

template <bool DELTA>
DEVICE void take_block(const Pass &pass, const Place &place, int block, const terms (&rows)[2],
                       const quad &bonus, Swept &swept)
{
    const backward_call &call = pass.call;
    Turntable &turntable = swept.turntables[place.part % WARPS];
#pragma unroll
    for (int i = 0; i < 2; i++) {
        turntable.put(QUERY, i, rows[i].q);
        if (DELTA)
            turntable.put(DELTA_KEY, i, rows[i].a);
        turntable.put(WRITE_KEY, i, quad_scaled(rows[i].key, rows[i].beta));
        turntable.put(Turntable::GATES, i, rows[i].g);
    }
    __syncwarp();
    differentiate_block<DELTA>(pass.spans, swept, block, turntable);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 2; i++) {
        const int row = block * BLOCK + fragment_row(2 * i), index = place.chunk.first + row;
        const bool present = row < place.chunk.count;
        term_gradients d{turntable.get(QUERY, i), DELTA ? turntable.get(DELTA_KEY, i) : quad{},
                         turntable.get(WRITE_KEY, i), turntable.get(Turntable::GATES, i)};
        if (!DELTA && call.early_q) {
            const uint16_t d_pair = swept.pairs[block][QUERY].element(row % BLOCK, row % BLOCK);
            const quad weights = quad_scaled(bonus, unpack<bf16>(d_pair).x);
            d.q = quad_fma(weights, rows[i].key, d.q);
            d.b = quad_fma(weights, rows[i].q, d.b);
        }
        const int channel = own_channel_in(place.part);
        factor_gradients share{};
        if (present && call.plain)
            share = store_gradients(&call, true, 1, index, place.head, channel, &rows[i], &d);
        else if (present)
            share = store_gradients(&call, false, 1, index, place.head, channel, &rows[i], &d);
        store_part(call, share, present, index, place.head, place.part);
    }
}

template <bool DELTA>
__global__ void __launch_bounds__(THREADS, 2) differentiate(const __grid_constant__ Pass pass)
{
    extern __shared__ Shared shared[];
    const backward_call &call = pass.call;
    const unsigned groups = divide_up(call.parts, WARPS);
    await_earlier_kernels();
    const Place place{ChunkHeads::find(call, blockIdx.x / groups),
                      int(blockIdx.x % groups * WARPS) + warp_index()};
    if (place.chunk.count == 0)
        return;

    const int bands = divide_up(pass.slices, Panel::BLOCKS);
    const auto fetch = [&](int index) {
        if (index < bands)
            fetch_band<DELTA>(pass, place, index, shared->bands[index % 2]);
        commit_copies();
    };
#pragma unroll 1
    for (int index = 0; index < 2; index++)
        fetch(index);
    Sweeps<DELTA> sweeps(pass, place);
#pragma unroll 1
    for (int index = 0; index < bands; index++) {
        await_groups_but<1>();
        __syncthreads();
#pragma unroll 1
        for (int slice = 0; slice < min(pass.slices - index * Panel::BLOCKS, Panel::BLOCKS);
             slice++)
            sweeps.take(shared->bands[index % 2], slice);
        __syncthreads();
        fetch(index + 2);
    }

    const quad bonus =
        DELTA ? quad{}
              : load_bonus(&call, place.chunk.sequence, place.head, own_channel_in(place.part));
    LaneTerms next(call, place.chunk, 0, place.head, place.part);
    sweeps.store(shared->swept);
    if (const float margin = sweeps.margin(call); DELTA && lane_index() == 0)
        ChunkMargins::find(pass, place.number, place.head).of_part[place.part] = margin;
    __syncthreads();
#pragma unroll 1
    for (int block = 0; block * BLOCK < place.chunk.count && place.part < call.parts; block++) {
        const terms rows[] = {next.widen(call, 0), next.widen(call, 1)};
        next = LaneTerms(call, place.chunk, block + 1, place.head, place.part);
        take_block<DELTA>(pass, place, block, rows, bonus, shared->swept);
    }
}

} // namespace

void differentiate_chunks(Queue &queue, const Pass &pass)
{
    const backward_call &call = pass.call;
    const unsigned blocks = ChunkHeads::count(call) * divide_up(call.parts, WARPS);
    launch_large(queue, call.delta ? differentiate<true> : differentiate<false>, blocks, THREADS,
                 sizeof(Shared), pass);
}

} // namespace recurd::gradients

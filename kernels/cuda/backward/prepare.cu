// All of blocks.cuh's formulas that involve no state: a warp makes the record of one block and
// head.
#include "kernels/cuda/backward/blocks.cuh"
#include "kernels/cuda/backward/inverse.cuh"

namespace recurd::gradients
{
namespace
{

// The weight of gate t in the logarithm of a row's factor.
DEVICE int span_entry(int level, bool writes, bool early, int row, int t)
{
    const int half = level < HALVES_OF_16 || level == DIAGONAL ? 0 : 8 >> (level - HALVES_OF_16);
    const int anchor = level == ENDS   ? (writes ? BLOCK - 1 : -1)
                       : level == MILD ? BLOCK / 2 - 1
                                       : (row & -2 * half) + half - 1;
    if (level == DIAGONAL || (half && writes == (row > anchor)))
        return 0;
    return writes ? (t <= anchor) - (t <= row) : (t <= row - early) - (t <= anchor);
}

DEVICE bool has_pair(int level, bool strict, int reader, int writer)
{
    if (reader == writer)
        return !strict && (level == MILD || level == DIAGONAL);
    return writer < reader &&
           (level == MILD ||
            (level >= HALVES_OF_16 && (reader ^ writer) << (level - HALVES_OF_16) >> 3 == 1));
}

// A warp for each level.
__global__ void __launch_bounds__(LEVELS *WARP) fill_spans(const __grid_constant__ Pass pass)
{
    const backward_call &call = pass.call;
    const int level = warp_index();
    await_earlier_kernels();
#pragma unroll 1
    for (int side = 0; side < SIDES; side++) {
        const bool early = side == QUERY ? call.early_q : call.early_a;
        const auto store = [&](LaneFragment(&to)[2][WARP], const Fragment &block) {
            to[0][lane_index()] = {block};
            to[1][lane_index()] = {transposed(block)};
        };
        store(pass.spans[level].of_side[side], pack_block<bf16>([&](int i) {
                  return float(span_entry(level, side == WRITE_KEY, early, fragment_row(i),
                                          fragment_column(i)));
              }));
        Fragment mask{};
#pragma unroll
        for (int i = 0; i < 8; i++)
            if (has_pair(level, early || side == DELTA_KEY, fragment_row(i), fragment_column(i)))
                mask.pairs[i / 2] |= 0xffffu << i % 2 * 16;
        if (side != WRITE_KEY)
            store(pass.spans[level].pairs[side], mask);
    }
}

// What a warp sums over a block's parts.
struct BlockSums {
    float pairs[WRITE_KEY][8] = {}; // P and N
    float strength[2] = {};         // -a . b, of the lane's rows
    float bonus[2] = {};
    float mildest[2] = {LOWEST_LOG, LOWEST_LOG};
};

template <bool DELTA>
DEVICE void prepare_part(const Pass &pass, char *record, int part, const terms &upper,
                         const terms &lower, BlockSums &sums)
{
    const Record layout{pass.parts, DELTA};
    float keys[SIDES][8], gates[8];
#pragma unroll
    for (int i = 0; i < 8; i++) {
        keys[QUERY][i] = element_of_quads(upper.q, lower.q, i);
        keys[DELTA_KEY][i] = element_of_quads(upper.a, lower.a, i);
        keys[WRITE_KEY][i] =
            element_of_quads(upper.key, lower.key, i) * (i & 2 ? lower : upper).beta;
        gates[i] = gate_log2(element_of_quads(upper.g, lower.g, i));
        sums.strength[i / 2 % 2] -= keys[DELTA_KEY][i] * keys[WRITE_KEY][i];
        if (part * BLOCK + channel_of_column(fragment_column(i)) < pass.call.shape.key_dim)
            sums.mildest[i / 2 % 2] = fmaxf(sums.mildest[i / 2 % 2], gates[i]);
    }
    const Split split(gates);
    const Fragment high = transposed(split.high), low = transposed(split.low);
    const auto logs = [&](int level, int side, float(&x)[8]) {
        const Fragment span = pass.spans[level].span(side, false);
        multiply(x, span, low);
        multiply(x, span, high);
    };

#pragma unroll
    for (int side = 0; side < SIDES; side++) {
        if (!DELTA && side == DELTA_KEY)
            continue;
        float x[8] = {};
        logs(ENDS, side, x);
        const int offset = side == QUERY ? layout.q() : side == DELTA_KEY ? layout.a() : layout.b();
        items_at<Tile>(record, offset)[part].write(
            pack_block<bf16>([&](int i) { return keys[side][i] * fast_exp2(x[i]); }));
        // The first row's write, with that row's own gate, spans the whole block.
        const auto whole = [&](int i) { return fast_exp2(x[i] + gates[i]); };
        if (side == WRITE_KEY && lane_index() < 4)
            items_at<float4>(record, Record::DECAYS)[part * 4 + lane_index()] = {
                whole(0), whole(1), whole(4), whole(5)};
    }

    for_each_level<DELTA>(logs, [&](int level, const float(&factors)[SIDES][8]) {
        const auto weighted = [&](int side) {
            return pack_block<bf16>([&](int i) { return keys[side][i] * factors[side][i]; });
        };
        const Fragment writes = weighted(WRITE_KEY);
#pragma unroll
        for (int side = 0; side < 1 + DELTA; side++) {
            float products[8] = {};
            multiply(products, weighted(side), writes);
            const Fragment mask = pass.spans[level].mask(side, false);
#pragma unroll
            for (int i = 0; i < 8; i++)
                if (mask.pairs[i / 2] & 1u << i % 2 * 16)
                    sums.pairs[side][i] += products[i];
        }
    });
}

template <bool DELTA>
__global__ void __launch_bounds__(THREADS, 3) prepare(const __grid_constant__ Pass pass)
{
    __shared__ Inverter inverters[CHUNK_BLOCKS];
    const backward_call &call = pass.call;
    await_earlier_kernels();
    const auto [chunk, number, head] = ChunkHeads::find(call, blockIdx.x);
    const int block = warp_index();
    if (chunk.count == 0)
        return;

    char *record = Record{pass.parts, DELTA}.find(pass, number, head, block);
    BlockSums sums;
    LaneTerms next(call, chunk, block, head, 0);
#pragma unroll 1
    for (int part = 0; part < pass.parts; part++) {
        const terms upper = next.widen(call, 0), lower = next.widen(call, 1);
        if (!DELTA && call.early_q) {
            const quad u = load_bonus(&call, chunk.sequence, head, own_channel_in(part));
            sums.bonus[0] += quad_dot(quad_product(upper.q, upper.key), u);
            sums.bonus[1] += quad_dot(quad_product(lower.q, lower.key), u);
        }
        next = LaneTerms(call, chunk, block, head, part + 1);
        prepare_part<DELTA>(pass, record, part, upper, lower, sums);
    }
    if constexpr (!DELTA) {
        const float bonus[] = {lane_sum<1, 4>(sums.bonus[0]), lane_sum<1, 4>(sums.bonus[1])};
#pragma unroll
        for (int i = 0; i < 8; i++)
            if (fragment_row(i) == fragment_column(i))
                sums.pairs[QUERY][i] += bonus[i / 2 % 2];
    }
    items_at<Tile>(record, Record::P)->write(pack_floats<bf16>(sums.pairs[QUERY]));
    if constexpr (DELTA) {
        BlockSystem system;
#pragma unroll
        for (int i = 0; i < 8; i++)
            system.n[i] = sums.pairs[DELTA_KEY][i];
#pragma unroll
        for (int i = 0; i < 2; i++) {
            system.strength[i] = lane_sum<1, 4>(sums.strength[i]);
            system.gate[i] = sums.mildest[i];
            for (int bit = 1; bit < 4; bit *= 2)
                system.gate[i] =
                    fmaxf(system.gate[i], __shfl_xor_sync(ALL_LANES, system.gate[i], bit));
        }
        inverters[block].invert(system, call.tied, block, *items_at<Tile>(record, Record::T),
                                ChunkMargins::find(pass, number, head));
    }
}

} // namespace

void prepare_blocks(Queue &queue, const Pass &pass)
{
    const backward_call &call = pass.call;
    queue.launch(fill_spans, 1, LEVELS * WARP, 0, pass);
    launch_large(queue, call.delta ? prepare<true> : prepare<false>, ChunkHeads::count(call),
                 THREADS, 0, pass);
}

} // namespace recurd::gradients

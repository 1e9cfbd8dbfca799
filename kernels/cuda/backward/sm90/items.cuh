// The chunks and heads that a block of the last kernel takes in turn, and the group of four warps
// that feeds them to the other two. Its copies run two bands of 64 columns ahead, so they go on
// while an item is finished. It also adds up the gradients of the gates and beta.
#pragma once

#include "kernels/cuda/backward/sm90/chunk.cuh"

namespace recurd::gradients::sm90
{

constexpr int ITEM_THREADS = 3 * wgmma::GROUP;
constexpr int MOST_ITEMS = ITEM_THREADS - 1; // of one block

// The value heads whose gradients of q and k are summed here follow one another in a block.
struct Item {
    piece chunk; // with a negative count past the last item
    int number, head;
    bool is_exact, adds; // to the sums of the head before it
};

struct Band {
    Panel e, d_e, d_output;
    Panel state[KEY_PANELS], gradient[KEY_PANELS]; // S' before the chunk, and dS' after it
};

// What the groups pass to each other. chunks.cuh has the formulas.
struct Exchange {
    Panel x_transposed, y_symmetric;
    PerRow columns[CHUNK_BLOCKS]; // of Z below the diagonal, by block of rows
    PerRow diagonal;
    PerRow queries;              // Z beta along a row below the diagonal, and q . read_q (dO S')
    PerRow reads;                // k . read_a (dE S')
    PerRow writes;               // k . write (E dS'), without beta
    float through[CHUNK_BLOCKS]; // shares of S . dS
};

// Bands alternate between their two places, and so do the keys and factors of items.
struct ChunkMemory {
    Band bands[2];
    Keys keys[2]; // an exact head has the fp32 kernels' gradients here instead
    Exchange exchange;
    RowFactors factors[2];
    Item items[ITEM_THREADS];

    // By all threads.
    DEVICE void list_items(const Pass &pass);

    // The index of the next item that is not empty.
    DEVICE int next(int index) const
    {
        do
            index++;
        while (items[index].chunk.count == 0);
        return index;
    }

    // Calls take(index, turn) for each.
    template <class Take>
    DEVICE void for_each_item(Take take) const
    {
#pragma unroll 1
        for (int index = next(-1), turn = 0; items[index].chunk.count > 0;
             index = next(index), turn++)
            take(index, turn);
    }
};

// The barriers, in the order in which an item meets them. `band` counts those of all items.
DEVICE NamedBarrier band_is_in(int band)
{
    return {1 + band % 2, ITEM_THREADS};
}

DEVICE NamedBarrier band_is_used(int band)
{
    return {3 + band % 2, ITEM_THREADS};
}

DEVICE NamedBarrier keys_are_in()
{
    return {5, ITEM_THREADS};
}

DEVICE NamedBarrier exchange_is_full()
{
    return {6, ITEM_THREADS};
}

DEVICE NamedBarrier keys_are_used()
{
    return {7, 2 * wgmma::GROUP};
}

HOST_DEVICE int count_sums(const backward_call &call)
{
    return count_chunks(call, CHUNK_ROWS) * (call.shape.value_heads / call.summed_heads);
}

DEVICE void ChunkMemory::list_items(const Pass &pass)
{
    const backward_call &call = pass.call;
    const int sum = blockIdx.x + threadIdx.x / call.summed_heads * gridDim.x,
              place = threadIdx.x % call.summed_heads;
    const int per_chunk = call.shape.value_heads / call.summed_heads;
    Item item{
        {0, 0, -1}, sum / per_chunk, sum % per_chunk * call.summed_heads + place, false, place > 0};
    if (sum < count_sums(call)) {
        item.chunk = find_piece(&call, item.number, call.steps, CHUNK_ROWS);
        item.is_exact = pass.is_exact(item.chunk.sequence, item.head);
    }
    items[threadIdx.x] = item;
}

template <bool DELTA>
class Feeder
{
  public:
    DEVICE Feeder(const Pass &pass, ChunkMemory &memory)
        : pass(pass), call(pass.call), memory(memory), bands(divide_up(pass.slices, Panel::BLOCKS)),
          ahead(memory.next(-1))
    {
    }

    DEVICE void run()
    {
        if (memory.items[ahead].chunk.count < 0)
            return;
        fetch_keys(ahead, 0);
#pragma unroll 1
        for (int band = 0; band < 2; band++)
            fetch_band(memory.bands[band]);
        announce<1>(band_is_in(0));
        memory.for_each_item([&](int index, int turn) { feed(index, turn); });
    }

  private:
    // Once all but the last PENDING groups of copies are in.
    template <int PENDING>
    DEVICE static void announce(NamedBarrier barrier)
    {
        await_groups_but<PENDING>();
        fence_for_async_reads();
        barrier.arrive();
    }

    DEVICE void feed(int index, int turn)
    {
        const int next = memory.next(index), first = turn * bands;
        float through = 0;
        if (bands == 1) // the keys are in the last group of copies
            announce<0>(keys_are_in());
#pragma unroll 1
        for (int band = first; band < first + bands; band++) {
            if (band == first + 1)
                keys_are_in().arrive(); // they came before this band
            through += multiply_ends(memory.bands[band % 2]);
            if (band + 1 < first + bands || memory.items[next].chunk.count > 0)
                announce<0>(band_is_in(band + 1));
            band_is_used(band).meet();
            if (band == first)
                fetch_keys(next, turn + 1);
            fetch_band(memory.bands[band % 2]);
        }
        if (const float sum = lane_sum(through); lane_index() == 0)
            memory.exchange.through[threadIdx.x / WARP] = sum;
        exchange_is_full().meet();
        if (threadIdx.x < WARP)
            store_factor_gradients(memory.items[index], memory.factors[turn % 2]);
    }

    // This thread's share of S . dS, from the very bytes that it copied.
    DEVICE static float multiply_ends(Band &band)
    {
        float sums[2] = {};
#pragma unroll 2
        for (int tile = 0; tile < KEY_PANELS * Panel::BLOCKS; tile++) {
            const auto own = [&](Panel *panels) {
                const uint4 bits =
                    shared_at<uint4>(panels[tile / Panel::BLOCKS]
                                         .block(tile % Panel::BLOCKS, threadIdx.x / WARP)
                                         .own);
                return Fragment{bits.x, bits.y, bits.z, bits.w};
            };
            const Fragment state = own(band.state), gradient = own(band.gradient);
#pragma unroll
            for (int i = 0; i < 8; i++)
                sums[i % 2] += element_of<bf16>(state, i) * element_of<bf16>(gradient, i);
        }
        return sums[0] + sums[1];
    }

    DEVICE void fetch_keys(int index, int turn) const
    {
        const Item &item = memory.items[index];
        if (item.chunk.count < 0)
            return;
        Keys &keys = memory.keys[turn % 2];
        const int head = item.is_exact ? item.head : item.head / call.group;
        fetch_rows<KEY_PANELS>(keys.q, call, item.is_exact ? &step_views::d_q : &step_views::q,
                               item.chunk, head);
        fetch_rows<KEY_PANELS>(keys.k, call, item.is_exact ? &step_views::d_b : &step_views::b,
                               item.chunk, head);
        fetch_item(memory.factors[turn % 2], ChunkRecord::find(pass, item.number, item.head).rows);
    }

    // Closes a group of copies. Of the states, a warp takes one part of each panel.
    DEVICE void fetch_band(Band &band)
    {
        const Item item = memory.items[ahead];
        if (item.chunk.count > 0) {
            const int column = band_ahead * Panel::SIDE, part = threadIdx.x / WARP;
            fetch_rows<1>(&band.e, call, &step_views::e, item.chunk, item.head, column);
            fetch_rows<1>(&band.d_output, call, &step_views::d_output, item.chunk, item.head,
                          column);
            if (DELTA)
                fetch_rows<1>(&band.d_e, call, &step_views::d_e, item.chunk, item.head, column);
#pragma unroll
            for (const bool backwards : {false, true}) {
                const Tile *from =
                    state_tiles(pass, item.number, item.head, backwards, column / BLOCK) + part;
                const uint32_t to = (backwards ? band.gradient : band.state)->block(0, part).own;
#pragma unroll
                for (int tile = 0; tile < KEY_PANELS * Panel::BLOCKS; tile++) {
                    const int panel = tile / Panel::BLOCKS, slice = tile % Panel::BLOCKS;
                    copy_async<16>(to + panel * sizeof(Panel) + slice * BLOCK * 128,
                                   reinterpret_cast<const uint4 *>(from + slice * PARTS +
                                                                   panel * Panel::BLOCKS) +
                                       lane_index(),
                                   column / BLOCK + slice < pass.slices);
                }
            }
            if (++band_ahead == bands) {
                band_ahead = 0;
                ahead = memory.next(ahead);
            }
        }
        commit_copies();
    }

    // A gate gets the reads from its row on, and the writes before it. By one warp, two rows to a
    // lane.
    DEVICE void store_factor_gradients(const Item &item, const RowFactors &factors) const
    {
        const Exchange &exchange = memory.exchange;
        float d_beta[2], reads[2], writes[2];
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const int row = 2 * lane_index() + i;
            float column = 0;
#pragma unroll
            for (const PerRow &share : exchange.columns)
                column += share.of[row];
            d_beta[i] = column + exchange.diagonal.of[row] + exchange.writes.of[row];
            reads[i] =
                exchange.queries.of[row] + exchange.reads.of[row] - factors.beta.of[row] * column;
            writes[i] = factors.beta.of[row] * exchange.writes.of[row];
        }
        const auto before = [](float x) {
            const float sum = __shfl_up_sync(ALL_LANES, running_sum(x), 1);
            return lane_index() > 0 ? sum : 0;
        };
        const auto mirrored = [](float x) { return __shfl_xor_sync(ALL_LANES, x, WARP - 1); };
        const float through = (exchange.through[0] + exchange.through[1]) +
                              (exchange.through[2] + exchange.through[3]);
        const float others = fast_exp2(factors.gate_sum.of[CHUNK_ROWS - 1]) * through +
                             before(writes[0] + writes[1]) +
                             mirrored(before(mirrored(reads[0] + reads[1]))) + reads[1];
#pragma unroll
        for (int i = 0; i < 2; i++)
            if (const int row = item.chunk.first + 2 * lane_index() + i;
                row < item.chunk.first + item.chunk.count)
                *factor_gradients_at(&call, row, item.head, 0) =
                    item.is_exact
                        ? sum_parts(&call, row, item.head, call.parts)
                        : factor_gradients{others + (i ? writes[0] : reads[0]), d_beta[i]};
    }

    const Pass &pass;
    const backward_call &call;
    ChunkMemory &memory;
    const int bands;
    int ahead, band_ahead = 0; // the next to be copied
};

} // namespace recurd::gradients::sm90

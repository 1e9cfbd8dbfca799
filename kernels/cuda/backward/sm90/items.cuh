// The chunks and heads that a block of the last kernel takes in turn, and their way into its shared
// memory. Copies run two bands of 64 columns ahead, so they go on while an item is finished.
#pragma once

#include "kernels/cuda/backward/sm90/chunk.cuh"

namespace recurd::gradients::sm90
{

constexpr int ITEM_THREADS = 2 * wgmma::GROUP;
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

struct Feed {
    Band bands[2];
    Keys keys[2]; // an exact head has the fp32 kernels' gradients here instead
    RowFactors factors[2];
    Item items[ITEM_THREADS];
};

HOST_DEVICE int count_sums(const backward_call &call)
{
    return count_chunks(call, CHUNK_ROWS) * (call.shape.value_heads / call.summed_heads);
}

template <bool DELTA>
class Feeder
{
  public:
    // Lists the block's items, and starts the copies for the first.
    DEVICE Feeder(const Pass &pass, Feed &feed)
        : pass(pass), call(pass.call), feed(feed), bands(divide_up(pass.slices, Panel::BLOCKS))
    {
        const int sum = blockIdx.x + threadIdx.x / call.summed_heads * gridDim.x,
                  place = threadIdx.x % call.summed_heads;
        const int per_chunk = call.shape.value_heads / call.summed_heads;
        Item item{{0, 0, -1},
                  sum / per_chunk,
                  sum % per_chunk * call.summed_heads + place,
                  false,
                  place > 0};
        await_earlier_kernels();
        if (sum < count_sums(call)) {
            item.chunk = find_piece(&call, item.number, call.steps, CHUNK_ROWS);
            item.is_exact = pass.is_exact(item.chunk.sequence, item.head);
        }
        feed.items[threadIdx.x] = item;
        __syncthreads();
        ahead = next(-1);
        fetch_keys(ahead, 0);
#pragma unroll 1
        for (int i = 0; i < 2; i++)
            fetch_band(feed.bands[i]);
    }

    // The index of the next item that is not empty.
    DEVICE int next(int index) const
    {
        do
            index++;
        while (feed.items[index].chunk.count == 0);
        return index;
    }

    // Runs take(band, meanwhile) on each band of an item. It must call meanwhile() once its
    // products have started. `turn` counts the items taken so far.
    template <class Take>
    DEVICE void for_each_band(int index, int turn, Take take)
    {
#pragma unroll 1
        for (int band = 0; band < bands; band++) {
            if (band == 1) // the next item's keys have been asked for since
                await_groups_but<2>();
            else
                await_groups_but<1>();
            share_copies(ITEM_THREADS);
            Band &own = feed.bands[(turn * bands + band) % 2];
            take(own, [&] {
                if (band == 0)
                    fetch_keys(next(index), turn + 1);
            });
            NamedBarrier{0, ITEM_THREADS}.meet();
            fetch_band(own);
        }
    }

  private:
    DEVICE void fetch_keys(int index, int turn) const
    {
        if (const Item item = feed.items[index]; item.chunk.count > 0) {
            Keys &keys = feed.keys[turn % 2];
            const int head = item.is_exact ? item.head : item.head / call.group;
            fetch_rows<ITEM_THREADS, KEY_PANELS>(
                keys.q, call, item.is_exact ? &step_views::d_q : &step_views::q, item.chunk, head);
            fetch_rows<ITEM_THREADS, KEY_PANELS>(
                keys.k, call, item.is_exact ? &step_views::d_b : &step_views::b, item.chunk, head);
            fetch_item<ITEM_THREADS>(feed.factors[turn % 2],
                                     ChunkRecord::find(pass, item.number, item.head).rows);
        }
        commit_copies();
    }

    // A warp copies one part of each slice of the states.
    DEVICE void fetch_band(Band &band)
    {
        const Item item = feed.items[ahead];
        if (item.chunk.count > 0) {
            const int column = band_ahead * Panel::SIDE, part = threadIdx.x / WARP;
            fetch_rows<ITEM_THREADS, 1>(&band.e, call, &step_views::e, item.chunk, item.head,
                                        column);
            fetch_rows<ITEM_THREADS, 1>(&band.d_output, call, &step_views::d_output, item.chunk,
                                        item.head, column);
            if (DELTA)
                fetch_rows<ITEM_THREADS, 1>(&band.d_e, call, &step_views::d_e, item.chunk,
                                            item.head, column);
#pragma unroll
            for (const bool backwards : {false, true}) {
                const Tile *from =
                    state_tiles(pass, item.number, item.head, backwards, column / BLOCK) + part;
                Panel &to = (backwards ? band.gradient : band.state)[part / Panel::BLOCKS];
#pragma unroll
                for (int slice = 0; slice < Panel::BLOCKS; slice++)
                    copy_async<16>(to.block(slice, part % Panel::BLOCKS).own,
                                   reinterpret_cast<const uint4 *>(from + slice * PARTS) +
                                       lane_index(),
                                   column / BLOCK + slice < pass.slices);
            }
            if (++band_ahead == bands) {
                band_ahead = 0;
                ahead = next(ahead);
            }
        }
        commit_copies();
    }

    const Pass &pass;
    const backward_call &call;
    Feed &feed;
    const int bands;
    int ahead, band_ahead = 0; // the next to be copied
};

} // namespace recurd::gradients::sm90

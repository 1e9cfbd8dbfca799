// The shared memory of the last kernel, and the warp that fills it. An *item* is one chunk of one
// value head. A block takes the items whose gradients of q and k are summed one after another.
//
//   loader  --items, keys, bands-->  query group, key group  --exchange-->  gates' warp
#pragma once

#include "kernels/cuda/backward/sm90/chunk.cuh"

namespace recurd::gradients::sm90
{

enum Side {
    QUERIES,
    KEYS,
    SIDES
};

constexpr int GROUP_WARPS = SIDES * CHUNK_BLOCKS;

// The barriers of two places that a writer and its readers take in turn.
class Handover
{
  public:
    DEVICE void init(int writers, int readers)
    {
#pragma unroll
        for (int place = 0; place < 2; place++) {
            full[place].init(writers);
            free[place].init(readers);
        }
    }

    // Returns the barrier at which the writer then arrives.
    DEVICE AsyncBarrier &await_free(unsigned turn)
    {
        free[turn % 2].wait(~turn / 2 % 2);
        return full[turn % 2];
    }

    DEVICE void await_full(unsigned turn)
    {
        full[turn % 2].wait(turn / 2 % 2);
    }

    DEVICE void release(unsigned turn)
    {
        free[turn % 2].arrive_as_warp();
    }

  private:
    AsyncBarrier full[2], free[2];
};

struct Item {
    RowFactors factors;
    piece chunk; // empty past the last item
    int number, head;
    int place_of_keys;
    bool begins_sum, ends_sum;
};

// 64 columns of all that has them.
struct Band {
    Panel e, d_e, d_output;
    Panel state[KEY_PANELS], gradient[KEY_PANELS]; // S' before the chunk, and dS' after it
};

// What one group finds for the others, in the names of chunks.cuh.
struct Findings {
    Triangle weighed; // X or Y

    // Sums of its Z. Those along the columns lack the column's r_k, and have a share for each
    // block.
    PerRow columns[CHUNK_BLOCKS]; // over the pairs that a gate lies between
    PerRow own_token;             // over the others
    PerRow reads; // of Z beta along a row, over the former; plus q . read_q (dO S'), or the like

    float through[CHUNK_BLOCKS]; // shares of S . dS
    float squares[CHUNK_BLOCKS]; // and of the squares of its terms
};

struct Exchange {
    Findings of[SIDES];
    PerRow writes;   // k . write (E dS'), without beta
    PerRow diagonal; // of dN
    AsyncBarrier full, free;
};

struct ChunkMemory {
    Band bands[2];
    Keys keys[2];
    Keys sums; // of the gradients
    Item items[2];
    Exchange exchange;
    Handover of_items, of_bands;

    DEVICE void init()
    {
        of_items.init(1, GROUP_WARPS + 1);
        of_bands.init(1, GROUP_WARPS);
        exchange.full.init(GROUP_WARPS);
        exchange.free.init(CHUNK_BLOCKS + 1);
    }

    // Calls take(item, turn) for each of the block's items.
    template <class Take>
    DEVICE void for_each_item(Take take)
    {
#pragma unroll 1
        for (unsigned turn = 0;; turn++) {
            of_items.await_full(turn);
            if (items[turn % 2].chunk.count == 0)
                return;
            take(items[turn % 2], turn);
            of_items.release(turn);
        }
    }
};

template <bool DELTA>
class Loader
{
  public:
    DEVICE Loader(const Pass &pass, const Maps &maps, ChunkMemory &memory)
        : pass(pass), call(pass.call), maps(maps), memory(memory)
    {
    }

    DEVICE void run()
    {
#pragma unroll 1
        for (int index = blockIdx.x; index < ChunkHeads::count(call); index += gridDim.x) {
            ChunkHeads next = ChunkHeads::find(call, index);
#pragma unroll 1
            for (int i = 0; i < call.summed_heads && next.chunk.count > 0; i++, next.head++) {
                load_item(next, i);
#pragma unroll 1
                for (int column = 0; column < call.shape.value_dim; column += Panel::SIDE)
                    load_band(next, column);
            }
        }
        AsyncBarrier &full = memory.of_items.await_free(items);
        if (elected())
            memory.items[items % 2].chunk.count = 0;
        full.arrive_as_warp();
    }

  private:
    // The keys come with the first head of a sum. Their place was last used by an item at least two
    // before this one, so it is as free as the item's own.
    DEVICE void load_item(const ChunkHeads &next, int summand)
    {
        Item &item = memory.items[items % 2];
        AsyncBarrier &full = memory.of_items.await_free(items++);
        place_of_keys ^= summand == 0;
        if (elected()) {
            item.chunk = next.chunk;
            item.number = next.number;
            item.head = next.head;
            item.place_of_keys = place_of_keys;
            item.begins_sum = summand == 0;
            item.ends_sum = summand == call.summed_heads - 1;
            load_bytes(&item.factors, &ChunkRecord::find(pass, next.number, next.head).rows,
                       sizeof item.factors, full);
            if (summand == 0) {
                Keys &keys = memory.keys[place_of_keys];
                load_keys(keys.q, maps.q, next.chunk, next.head / call.group, full);
                load_keys(keys.k, maps.k, next.chunk, next.head / call.group, full);
            }
        }
        full.arrive_as_warp();
    }

    DEVICE void load_band(const ChunkHeads &next, int column)
    {
        Band &band = memory.bands[bands % 2];
        AsyncBarrier &full = memory.of_bands.await_free(bands++);
        if (elected()) {
            maps.e.load(band.e, next.chunk, next.head, column, full);
            maps.d_output.load(band.d_output, next.chunk, next.head, column, full);
            if (DELTA)
                maps.d_e.load(band.d_e, next.chunk, next.head, column, full);
#pragma unroll
            for (const bool backwards : {false, true})
                load_bytes(backwards ? band.gradient : band.state,
                           state_band(pass, next.number, next.head, backwards, column),
                           sizeof band.state, full);
        }
        full.arrive_as_warp();
    }

    const Pass &pass;
    const backward_call &call;
    const Maps &maps;
    ChunkMemory &memory;
    unsigned items = 0, bands = 0; // so far
    int place_of_keys = 0;
};

} // namespace recurd::gradients::sm90

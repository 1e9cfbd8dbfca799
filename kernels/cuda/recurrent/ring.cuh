// Deferred writes, for a gate per head. A slot keeps its state S_0 as it was some rows ago, and a
// ring with the key, u and gate of each row since. With G the running sum of those gates,
//
//   S_p = e^(G_p) S_0 + sum over j <= p of e^(G_p - G_j) k_j u_j'
//
// so a step reads the state, and only one in sixteen *folds* the ring into it and writes it back.
// A draft's rows are entries past the committed ones.
//
// Each narrow band of a head has a page, which only one block touches, so that nobody changes a
// count that another has yet to read. The blocks of a key head share its keys, and keep their pages
// in step. All zero is an empty ring.
#pragma once

#include "kernels/cuda/recurrent/recurrent.cuh"

namespace recurd::recurrent
{

constexpr int RING_ENTRIES = 16;

// No model with a gate per head has wider keys.
constexpr int MOST_RING_CHANNELS = 128;

// One block may add new keys while another still folds the old.
constexpr int RING_KEYS = RING_ENTRIES + MOST_DEFERRED_ROWS;

struct alignas(16) Cursor {
    int count; // of committed entries
    int drafted;
    int first_key;
    int has_folded;

    DEVICE bool is_in_use() const
    {
        return count + drafted > 0;
    }
};

// Each warp's copy of its block's cursor. The compiler would make later loads wait for one that
// went straight to registers.
struct CursorInbox {
    Cursor of_warp[THREADS / WARP];

    // Once the warp has awaited its copies.
    DEVICE Cursor take() const
    {
        __syncwarp();
        return of_warp[threadIdx.x / WARP];
    }
};

struct Page {
    Cursor cursor;
    float gates[RING_ENTRIES];
    float u[RING_ENTRIES][NARROW];
};

HOST_DEVICE int pages_in(const op_shape &shape)
{
    return shape.value_heads * divide_up(shape.value_dim, NARROW);
}

// As they are stored: padded with zeros, like staged ones.
HOST_DEVICE int key_floats(const op_shape &shape)
{
    return shape.key_dim <= 64 ? 64 : MOST_RING_CHANNELS;
}

// What one block has of its sequence's ring, which holds all the pages and then each key head's
// keys. Columns count from the band's first.
class Ring
{
  public:
    // `slot` is the offset of the job's.
    DEVICE Ring(const Launch &launch, const Job &job, int64_t slot, Band band)
        : launch(launch), job(job), band(band),
          all(launch.call.states.ring && slot != PADDING
                  ? static_cast<Page *>(in_slot(launch.call.states.ring, slot))
                  : nullptr)
    {
    }

    static size_t bytes(const op_shape &shape)
    {
        return pages_in(shape) * sizeof(Page) +
               sizeof(float) * shape.key_heads * RING_KEYS * key_floats(shape);
    }

    // Padding has none.
    DEVICE bool exists() const
    {
        return all;
    }

    DEVICE Page &page(unsigned column = 0) const
    {
        const unsigned slices = divide_up<unsigned>(launch.call.shape.value_dim, NARROW);
        return in_global(all)[job.head * slices + (band.first + column) / NARROW];
    }

    DEVICE float *u(int entry, unsigned column) const
    {
        return &page(column).u[entry][column % NARROW];
    }

    DEVICE float *key(const Cursor &cursor, int entry) const
    {
        float *keys = reinterpret_cast<float *>(in_global(all) + pages_in(launch.call.shape));
        return keys + (launch.key_head(job.head) * RING_KEYS +
                       unsigned(cursor.first_key + entry) % RING_KEYS) *
                          key_floats(launch.call.shape);
    }

    DEVICE void order_cursor(CursorInbox &inbox) const
    {
        Cursor &own = inbox.of_warp[threadIdx.x / WARP];
        if (lane_index() == 0 && exists())
            copy_async<sizeof own>(shared_address(&own), &page().cursor);
        else if (lane_index() == 0)
            own = {};
    }

    // Once the whole block has read the old one.
    DEVICE void set_cursor(const Cursor &cursor) const
    {
        if (int(threadIdx.x) * NARROW < band.width)
            page(threadIdx.x * NARROW).cursor = cursor;
    }

    // For a block that does not defer: S_0 becomes S_count. The entries stay unless it `stores` the
    // state; a draft goes.
    template <class State>
    DEVICE void drain_into(State &state, const Cursor &old, bool stores) const
    {
        const float *gates = page().gates;
        const int last_column = band.width - State::COLUMNS; // lanes beyond it store nothing
        float sum = 0;
#pragma unroll 1
        for (int j = 0; j < old.count; j++)
            sum += gates[j];
        state.shrink(Decay::of(sum));
        sum = 0;
#pragma unroll 1
        for (int j = old.count - 1; j >= 0; sum += gates[j--])
            state.add(expf(sum), key(old, j), *u(j, min(state.first_column(), last_column)));
        set_cursor(stores ? Cursor{} : Cursor{old.count, 0, old.first_key, old.has_folded});
    }

  private:
    const Launch &launch;
    const Job &job;
    const Band band;
    Page *const all;
};

} // namespace recurd::recurrent

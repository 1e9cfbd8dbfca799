// Deferred writes, for a gate per head. A slot keeps its state S_0 as it was some rows ago, and a
// ring with the key, u and gate of each row since. With G the running sum of those gates,
//
//   S_p = e^(G_p) S_0 + sum over j <= p of e^(G_p - G_j) k_j u_j'
//
// so a step reads the state, and only one in sixteen *folds* the ring into it and writes it back.
// A draft's rows are entries past the committed ones.
//
// Every 32 columns of a head have a page, which only one block touches, so that no block changes a
// count that another has yet to read. The blocks of a key head share its keys, and keep their pages
// in step. All zero is an empty ring.
#pragma once

#include "kernels/cuda/recurrent/bands.cuh"

namespace recurd::recurrent
{

constexpr int RING_ENTRIES = 16;

// Few models have wider keys.
constexpr int MOST_RING_CHANNELS = 128;

// Whether a ring can serve such a layer. Its kernels move rows of a state in pieces of 16 bytes.
inline bool suits_ring(const Call &call)
{
    const op_shape &shape = call.shape;
    return call.form == Form::PER_HEAD && shape.key_dim <= MOST_RING_CHANNELS &&
           (shape.key_dim | shape.value_dim) * element_bytes(shape.state_type) % 16 == 0;
}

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

    // A first ring is cut short, each by its own amount, so that the folds do not all fall
    // together.
    DEVICE int capacity(int slot, int key_head) const
    {
        return RING_ENTRIES - (has_folded ? 0 : (slot * 7U + key_head) % RING_ENTRIES);
    }

    // The committed entries, and those of a pending draft that the launch accepts.
    DEVICE int count_with_accepted(const Launch &launch, int sequence) const
    {
        const Call &call = launch.call;
        return call.states.accepted
                   ? count + min(drafted, launch.accepted(sequence) * call.options.householders)
                   : count;
    }
};

// Each warp's copy of its block's cursor. The compiler would make later loads wait for one that
// went straight to registers.
template <int WARPS>
struct CursorInbox {
    Cursor of_warp[WARPS];

    // From a Ring or a ChannelRing.
    template <class AnyRing>
    DEVICE void order(const AnyRing &ring, int head, int column)
    {
        Cursor &own = of_warp[threadIdx.x / WARP];
        if (lane_index() == 0 && ring.exists())
            copy_async<sizeof own>(shared_address(&own), &ring.cursor(head, column));
        else if (lane_index() == 0)
            own = {};
    }

    // Once the warp has awaited its copies.
    DEVICE Cursor take() const
    {
        __syncwarp();
        return of_warp[threadIdx.x / WARP];
    }
};

struct Page {
    Cursor cursor;
    unsigned arrivals[2]; // in a key head's first page: arrives_last() on the windows of q and of k
    alignas(64) float gates[RING_ENTRIES];
    float u[RING_ENTRIES][NARROW];

    // For a sequence that starts from zero, whose ring may hold anything.
    DEVICE void reset_arrivals()
    {
        arrivals[0] = arrivals[1] = 0;
    }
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

// Where a sequence's ring lies. `Kind` is the Ring or ChannelRing that derives from this.
template <class Kind>
class RingPlace
{
  public:
    DEVICE RingPlace(const op_shape &shape, void *ring) : shape(shape), memory(ring)
    {
    }

    // `offset` is from offset_beside(), and may be PADDING.
    DEVICE RingPlace(const Launch &launch, int64_t offset)
        : RingPlace(launch.call.shape, launch.call.states.ring && offset != PADDING
                                           ? in_slot(launch.call.states.ring, offset)
                                           : nullptr)
    {
    }

    // `slot` is the offset of the sequence's state.
    DEVICE static Kind of(const Launch &launch, int sequence, int64_t slot)
    {
        const int64_t own_bytes = launch.call.states.ring_slot_bytes;
        return {launch, own_bytes ? offset_beside(slot, launch.slot(sequence), own_bytes) : slot};
    }

    // Padding has none.
    DEVICE bool exists() const
    {
        return memory;
    }

  protected:
    template <class Item>
    DEVICE Item *all() const
    {
        return in_global(static_cast<Item *>(memory));
    }

    const op_shape &shape;

  private:
    void *const memory;
};

// A sequence's ring, which holds all the pages and then each key head's keys.
class Ring : public RingPlace<Ring>
{
  public:
    using RingPlace::RingPlace;

    static size_t bytes(const op_shape &shape)
    {
        return pages_in(shape) * sizeof(Page) +
               sizeof(float) * shape.key_heads * RING_KEYS * key_floats(shape);
    }

    DEVICE Page &page(int head, unsigned column) const
    {
        return all<Page>()[head * divide_up<unsigned>(shape.value_dim, NARROW) + column / NARROW];
    }

    DEVICE float *u(int head, unsigned column, int entry) const
    {
        return &page(head, column).u[entry][column % NARROW];
    }

    DEVICE float *key(int key_head, const Cursor &cursor, int entry) const
    {
        float *keys = reinterpret_cast<float *>(all<Page>() + pages_in(shape));
        return keys + (key_head * RING_KEYS + unsigned(cursor.first_key + entry) % RING_KEYS) *
                          key_floats(shape);
    }

    DEVICE Cursor &cursor(int head, unsigned column) const
    {
        return page(head, column).cursor;
    }

    // A band's pages, whatever they held. By the first threads of a block.
    DEVICE void empty(int head, Band band) const
    {
        if (int(threadIdx.x) * NARROW < band.width) {
            Page &own = page(head, band.first + threadIdx.x * NARROW);
            own.cursor = {};
            own.reset_arrivals();
        }
    }

    // For a block that does not defer: its band of S_0 becomes S_count. The entries stay unless it
    // `stores` the state; a draft goes. The whole block must have read the old cursor.
    template <class State>
    DEVICE void drain_into(State &state, int head, int key_head, Band band, const Cursor &old,
                           bool stores) const
    {
        const float *gates = page(head, band.first).gates;
        const int last_column = band.width - State::COLUMNS; // lanes beyond it store nothing
        const int column = band.first + min(state.first_column(), last_column);
        float sum = 0;
#pragma unroll 1
        for (int j = 0; j < old.count; j++)
            sum += gates[j];
        state.shrink(Decay::of(sum));
        sum = 0;
#pragma unroll 1
        for (int j = old.count - 1; j >= 0; sum += gates[j--])
            state.add(expf(sum), key(key_head, old, j), *u(head, column, j));
        if (int(threadIdx.x) * NARROW < band.width)
            page(head, band.first + threadIdx.x * NARROW).cursor =
                stores ? Cursor{} : Cursor{old.count, 0, old.first_key, old.has_folded};
    }
};

} // namespace recurd::recurrent

// Deferred writes, for a gate per channel. A slot keeps its state as it was some rows ago, and a
// ring with an entry for each row since: all that the row's update, S = d S + k u' + b w', needs.
//
// An entry is half as large again as with a gate per head (ring.cuh), so there are half as many.
// Every WIDEST columns of a head have a page, with their own copy of d, k and b, so no block that
// appends shares anything with another. Narrower blocks may drain a ring, so a page has a cursor
// for every NARROW columns. All zero is an empty ring.
#pragma once

#include "kernels/cuda/recurrent/ring.cuh"

namespace recurd::recurrent
{

constexpr int CHANNEL_ENTRIES = MOST_DEFERRED_ROWS;

inline bool suits_channel_ring(const Call &call)
{
    const op_shape &shape = call.shape;
    return gates_channels(call.form) && shape.key_dim <= MOST_RING_CHANNELS &&
           (shape.key_dim | shape.value_dim) * element_bytes(shape.state_type) % 16 == 0;
}

// Where an entry's vectors begin, in floats. They are padded with zeros, like staged ones.
struct EntryLayout {
    int keys, columns; // in a vector
    bool rank_two;

    HOST_DEVICE EntryLayout(const op_shape &shape, int keys, bool rank_two)
        : keys(keys), columns(shape.value_dim > SLICE ? WIDEST : SLICE), rank_two(rank_two)
    {
    }

    HOST_DEVICE int k() const // after d, as a Decay
    {
        return keys;
    }

    HOST_DEVICE int b() const
    {
        return 2 * keys;
    }

    HOST_DEVICE int u() const
    {
        return (2 + rank_two) * keys;
    }

    HOST_DEVICE int w() const
    {
        return u() + columns;
    }

    HOST_DEVICE int floats() const
    {
        return w() + (rank_two ? columns : 0);
    }

    HOST_DEVICE int page_bytes() const
    {
        return CURSOR_BYTES + CHANNEL_ENTRIES * floats() * int(sizeof(float));
    }

    static constexpr int CURSOR_BYTES = 128; // a cache line, before the entries
    static_assert(WIDEST / NARROW * sizeof(Cursor) <= CURSOR_BYTES);
};

inline size_t channel_ring_bytes(const Call &call)
{
    const op_shape &shape = call.shape;
    return size_t(shape.value_heads) * divide_up(shape.value_dim, WIDEST) *
           EntryLayout(shape, key_floats(shape), call.form == Form::RANK_TWO).page_bytes();
}

// A sequence's ring. Where it has the functions of a Ring, they mean the same.
template <int K, Form FORM>
class ChannelRing : public RingPlace<ChannelRing<K, FORM>>
{
  public:
    using RingPlace<ChannelRing>::RingPlace;

    DEVICE EntryLayout layout() const
    {
        return {this->shape, K, FORM == Form::RANK_TWO};
    }

    DEVICE Cursor &cursor(int head, unsigned column) const
    {
        return reinterpret_cast<Cursor *>(page(head, column))[column % WIDEST / NARROW];
    }

    DEVICE float *entry(int head, int column, int index) const
    {
        return reinterpret_cast<float *>(page(head, column) + EntryLayout::CURSOR_BYTES) +
               index * layout().floats();
    }

    // By the first threads of a block.
    DEVICE void set_cursors(int head, Band band, const Cursor &to) const
    {
        if (int(threadIdx.x) * NARROW < band.width)
            cursor(head, band.first + threadIdx.x * NARROW) = to;
    }

    DEVICE void empty(int head, Band band) const
    {
        set_cursors(head, band, {});
    }

    template <class State>
    DEVICE void drain_into(State &state, int head, int, Band band, const Cursor &old,
                           bool stores) const
    {
        const EntryLayout at = layout();
        const int column = band.first % WIDEST + state.first_column();
#pragma unroll 1
        for (int j = 0; j < old.count; j++) {
            const float *vectors = entry(head, band.first, j);
            state.shrink(reinterpret_cast<const Decay *>(vectors));
            state.add(1, vectors + at.k(), vectors[at.u() + column]);
            if constexpr (FORM == Form::RANK_TWO)
                state.add(1, vectors + at.b(), vectors[at.w() + column]);
        }
        set_cursors(head, band, stores ? Cursor{} : Cursor{old.count, 0, 0, old.has_folded});
    }

  private:
    DEVICE char *page(int head, unsigned column) const
    {
        const int index =
            head * divide_up<unsigned>(this->shape.value_dim, WIDEST) + column / WIDEST;
        return this->template all<char>() + index * layout().page_bytes();
    }
};

template <int K, Form FORM>
using RingOf = std::conditional_t<gates_channels(FORM), ChannelRing<K, FORM>, Ring>;

} // namespace recurd::recurrent

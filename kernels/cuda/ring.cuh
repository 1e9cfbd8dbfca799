// Deferred writes, for a gate per head. A slot keeps its state S_0 as it was some rows ago, and a
// ring with the key, u and gate of each row since. With G the running sum of those gates,
//
//   S_p = e^(G_p) S_0 + sum over j <= p of e^(G_p - G_j) k_j u_j'
//
// so a step reads the state, and only one in sixteen *folds* the ring into it and writes it back.
// A draft's rows are entries past the committed ones.
//
// Each block has a page to itself, so that nobody changes a count that another has yet to read. The
// blocks of a key head share its keys, and keep their pages in step. All zero is an empty ring.
#pragma once

#include "kernels/cuda/recurrent.cuh"

namespace recurd::recurrent
{

constexpr int RING_ENTRIES = 16;

// One block may add new keys while another still folds the old.
constexpr int RING_KEYS = RING_ENTRIES + MOST_DEFERRED_ROWS;

struct alignas(16) Cursor {
    int count; // of committed entries
    int drafted;
    int first_key;
    int has_folded;
};

struct alignas(16) Entries {
    float gates[RING_ENTRIES];
    float u[RING_ENTRIES][SLICE];
};

struct Page {
    Cursor cursor;
    Entries entries;
};

HOST_DEVICE int pages_in(const op_shape &shape)
{
    return shape.value_heads * divide_up(shape.value_dim, SLICE);
}

// S_0 becomes S_count. key(j) points to entry j's.
template <int K, class Key>
DEVICE void fold(State<K> &state, const Entries &entries, int count, Key key)
{
    using Layout = State<K>;
    float sum = 0;
    for (int j = 0; j < count; j++)
        sum += entries.gates[j];
    const Decay decay = Decay::of(sum);
#pragma unroll
    for (int i = 0; i < 4 * Layout::ROWS; i++)
        state.at(i / 4, i % 4) = decay(state.at(i / 4, i % 4));
    sum = 0;
#pragma unroll 1
    for (int j = count - 1; j >= 0; sum += entries.gates[j--]) {
        const float4 u = load_quad(&entries.u[j][Layout::column(0)]);
        const float weight = expf(sum),
                    written[] = {weight * u.x, weight * u.y, weight * u.z, weight * u.w};
#pragma unroll
        for (int run = 0; run < Layout::ROWS; run += 4) {
            const float4 k = load_quad(key(j) + Layout::row(run));
#pragma unroll
            for (int i = 0; i < 16; i++)
                state.at(run + i / 4, i % 4) += (&k.x)[i / 4] * written[i % 4];
        }
    }
}

// What one block has of its sequence's ring: all the pages, and then each key head's keys.
template <int K>
struct Ring {
    Page *page; // null for padding, or if there is no ring
    float *keys;

    DEVICE static Ring of(const Launch &launch, const Job &job, int slice)
    {
        const advance &call = launch.call;
        if (!call.states.ring || job.kind == Job::BLANK)
            return {};
        Page *pages =
            static_cast<Page *>(in_slot(call.states.ring, slot_offset(launch, job.sequence)));
        float *all_keys = reinterpret_cast<float *>(pages + pages_in(call.shape));
        return {pages + job.head * launch.slices() + slice,
                all_keys + launch.key_head(job.head) * RING_KEYS * K};
    }

    static size_t bytes(const op_shape &shape)
    {
        return pages_in(shape) * sizeof(Page) + sizeof(float) * shape.key_heads * RING_KEYS * K;
    }

    DEVICE Cursor cursor() const
    {
        return page ? page->cursor : Cursor{};
    }

    DEVICE bool is_in_use() const
    {
        const Cursor now = cursor();
        return now.count + now.drafted > 0;
    }

    DEVICE float *key(const Cursor &cursor, int entry) const
    {
        return keys + unsigned(cursor.first_key + entry) % RING_KEYS * K;
    }

    // For a block that does not defer. The entries stay unless it `stores` the state; a draft goes.
    DEVICE void drain_into(State<K> &state, bool stores) const
    {
        const Cursor old = cursor();
        fold(state, page->entries, old.count, [&](int j) { return key(old, j); });
        __syncthreads();
        if (threadIdx.x == 0)
            page->cursor = stores ? Cursor{} : Cursor{old.count, 0, old.first_key, old.has_folded};
    }
};

} // namespace recurd::recurrent

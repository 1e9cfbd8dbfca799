// A decode block's side of its sequence's ring, which ring.cuh describes.
//
// The state in memory meets each row's k and q as it passes. What the entries add to those products
// follows from the overlaps of their keys with k and q, so it takes one thread for each column.
#pragma once

#include "kernels/cuda/decode/params.cuh"

namespace recurd::decode
{

class BlockRing
{
  public:
    DEVICE BlockRing(const Params &params, const op_shape &shape, const Part &part,
                     RingStatus &status)
        : params(params), shape(shape), part(part), status(status)
    {
    }

    DEVICE unsigned *arrivals(int input) const
    {
        return &ring().page(part.key_head * params.group, 0).arrivals[input];
    }

    // Starts the loads that do not depend on the cursor. The first threads take a gate each.
    DEVICE void fetch_cursor(const Sequence &sequence)
    {
        status.all = static_cast<Page *>(sequence.in(params.rings, params.ring_slot_bytes));
        status.pages = &ring().page(part.first_head, part.first_column);
        status.settled = page(0).cursor;
        const int column = threadIdx.x / RING_ENTRIES << params.column_bits;
        gate = column < part.columns ? page(column).gates[threadIdx.x % RING_ENTRIES] : 0;
    }

    // Decides whether to fold, and sends for the keys and the entries. A sequence that starts from
    // zero folds at once, to overwrite what its slot holds.
    DEVICE void open(const Sequence &sequence, int rows)
    {
        const Cursor cursor = sequence.is_fresh ? Cursor{} : status.settled;
        status.count = cursor.count + min(cursor.drafted, sequence.accepted * params.per_token);
        const int capacity = params.staggers ? cursor.capacity(sequence.slot, 0) : RING_ENTRIES;
        status.folds = sequence.is_fresh || !params.defers || status.count + rows > capacity;
        const int first_key =
            unsigned(cursor.first_key + (status.folds ? status.count : 0)) % RING_KEYS;
        status.settled = {status.folds ? 0 : status.count, 0, first_key,
                          status.folds ? !sequence.is_fresh : cursor.has_folded};
        if (own_entry() < status.count) {
            const float *key = ring().key(part.key_head, cursor, own_entry());
#pragma unroll
            for (int i = 0; i < QUADS; i++)
                copy_async<16>(shared_address(&copy().keys[own_entry()][own_channel(i)]),
                               key + own_channel(i), own_channel(i) < key_floats(shape));
        }
        const int column = threadIdx.x / RING_ENTRIES * NARROW, entry = threadIdx.x % RING_ENTRIES;
        if (column < part.columns && entry < status.count)
            prefetch(page(column).u[entry]);
    }

    // 16 lanes have a head's gates, and each sums those from its own on. A barrier must follow.
    DEVICE void weigh_entries() const
    {
        if (int(threadIdx.x) / WARP * (WARP / RING_ENTRIES) << params.column_bits >= part.columns)
            return;
        const int head = threadIdx.x / RING_ENTRIES, entry = threadIdx.x % RING_ENTRIES;
        float sum = entry < status.count ? gate : 0;
#pragma unroll
        for (int distance = 1; distance < RING_ENTRIES; distance *= 2) {
            const float later = __shfl_down_sync(ALL_LANES, sum, distance);
            sum += entry + distance < RING_ENTRIES ? later : 0;
        }
        const Decay decay = Decay::of(sum);
        if (entry == 0)
            copy().decays[head] = decay;
        copy().weights[head][(entry + RING_ENTRIES - 1) % RING_ENTRIES] = entry ? decay(1) : 1;
    }

    DEVICE bool is_folding() const
    {
        return status.folds;
    }

    // The decay since the state in memory, or in a folded tile.
    DEVICE float weight(int column) const
    {
        return status.folds ? 1 : copy().decays[head_of(column)](1);
    }

    // Whether the fold changes the state in memory.
    DEVICE bool has_entries() const
    {
        return status.count > 0;
    }

    // Takes the entries into a tile, whose lanes fetch two each. `column` is this lane's first.
    template <class Tile>
    DEVICE void fold(Tile &tile, int column) const
    {
        const int head = head_of(column);
        float4 u[2] = {};
#pragma unroll
        for (int half = 0; half < 2; half++)
            if (const int j = half * Tile::ROW_LANES + Tile::row_lane();
                j < status.count && column < part.columns)
                u[half] = load_quad(&page(column).u[j][column % NARROW]);
        tile.shrink(copy().decays[head]);
#pragma unroll 1
        for (int j = 0; j < status.count; j++) {
            if (j == Tile::ROW_LANES)
                u[0] = u[1];
            const auto of_entry = [&](float x) { return Tile::from_row_lane(x, j); };
            tile.add(copy().keys[j], scaled({of_entry(u[0].x), of_entry(u[0].y), of_entry(u[0].z),
                                             of_entry(u[0].w)},
                                            copy().weights[head][j]));
        }
    }

    // Sends for the entries of a tile, to [RING_ENTRIES][TILE_COLUMNS] floats. Absent ones are
    // zero.
    DEVICE void order_entries(uint32_t to, int column) const
    {
        column += lane_index() % 4 * 4;
        const float *u = &page(column).u[lane_index() / 4][column % NARROW];
        const int left = column < part.columns ? status.settled.count - lane_index() / 4 : 0;
#pragma unroll
        for (int half = 0; half < 2; half++)
            copy_async<16>(to + (half * WARP + lane_index()) * 16, u + half * 8 * NARROW,
                           half * 8 < left);
    }

    // Once this thread's keys have arrived. The step's own rows follow the committed entries. A
    // barrier must follow.
    DEVICE void find_overlaps(int rows) const
    {
        if (threadIdx.x >= FEWEST_WARPS * WARP)
            return;
        const int entry = own_entry(), own_row = entry - status.settled.count;
        const float *key = own_row < 0 ? copy().keys[entry] : staged_row(own_row).k;
        float4 quads[QUADS] = {};
        if (own_row < rows)
#pragma unroll
            for (int i = 0; i < QUADS; i++)
                quads[i] = load_quad(key + own_channel(i));
#pragma unroll 1
        for (int r = 0; r < rows; r++) {
            StagedRow &row = staged_row(r);
            float4 with_k{}, with_q{};
#pragma unroll
            for (int i = 0; i < QUADS; i++) {
                add_products(with_k, quads[i], load_quad(row.k + own_channel(i)));
                add_products(with_q, quads[i], load_quad(row.q + own_channel(i)));
            }
            const float2 overlap{lane_sum<1, SHARERS>(sum_of(with_k)),
                                 lane_sum<1, SHARERS>(sum_of(with_q))};
            if (own_channel(0) == 0) {
                row.overlaps[entry] = own_row < r ? overlap : float2{};
                if (own_row == r)
                    row.own_overlap = overlap.y;
            }
        }
    }

    // Finishes a column's rows, whose v and o have only the part of the state in memory so far, and
    // appends their u. `entries` is where the column's came to. Returns NaN if the state is not
    // finite.
    DEVICE float solve(int column, int rows, const float *entries) const
    {
        const int head = head_of(column);
        float *appended = &page(column).u[status.settled.count][column % NARROW];
        float u[RING_ENTRIES], trouble = 0;
#pragma unroll
        for (int j = 0; j < RING_ENTRIES; j += 4) {
            const float4 weights = load_quad(&copy().weights[head][j]);
#pragma unroll
            for (int i = 0; i < 4; i++)
                u[j + i] = entries[(j + i) * TILE_COLUMNS] * (status.folds ? 0 : (&weights.x)[i]);
        }
#pragma unroll 1
        for (int r = 0; r < rows; r++) {
            StagedRow &row = staged_row(r);
            float along_key = 0, along_q = 0;
#pragma unroll
            for (int j = 0; j < RING_ENTRIES; j += 2) {
                const float4 with = load_quad(&row.overlaps[j].x);
                along_key += with.x * u[j] + with.z * u[j + 1];
                along_q += with.y * u[j] + with.w * u[j + 1];
            }
            const auto [decay, beta] = row.gates[head];
            const float own = beta * (row.v[column] - (params.delta ? decay(along_key) : 0));
            row.o[column] += decay(along_q, row.own_overlap * own);
            appended[r * NARROW] = own;
            trouble =
                fmaf(row.key_norm * own, 0, trouble); // the row adds at most |k| u to the state
            if (r + 1 < rows)
#pragma unroll
                for (int j = 0; j < RING_ENTRIES; j++)
                    u[j] = j == status.settled.count + r ? own : decay(u[j]);
        }
        return trouble;
    }

    // Appends the rows' keys and gates. The whole block must have read the old gates.
    DEVICE void append(int rows) const
    {
        if (part.leads(params) && lane_index() < key_floats(shape) / 4)
#pragma unroll 1
            for (int r = threadIdx.x / WARP; r < rows; r += blockDim.x / WARP)
                store_quad(ring().key(part.key_head, status.settled, status.settled.count + r) +
                               4 * lane_index(),
                           load_quad(staged_row(r).k + 4 * lane_index()));
        const int from_end = blockDim.x - 1 - threadIdx.x;
        const int column = from_end / MOST_DEFERRED_ROWS * NARROW,
                  r = from_end % MOST_DEFERRED_ROWS;
        if (r < rows && column < part.columns)
            page(column).gates[status.settled.count + r] = staged_row(r).logs[head_of(column)];
    }

    // Counts the appended `rows` as committed, or else as a draft.
    DEVICE void close(int rows, bool is_fresh) const
    {
        if (const int column = threadIdx.x * NARROW; column < part.columns) {
            page(column).cursor = {status.settled.count + (params.speculates ? 0 : rows),
                                   params.speculates ? rows : 0, status.settled.first_key,
                                   status.settled.has_folded};
            if (is_fresh)
                page(column).reset_arrivals();
        }
    }

  private:
    // So many threads share the key of an entry.
    static constexpr int SHARERS = FEWEST_WARPS * WARP / RING_ENTRIES, QUADS = K / 4 / SHARERS;

    DEVICE static int own_entry()
    {
        return threadIdx.x / SHARERS;
    }

    DEVICE static int own_channel(int i)
    {
        return (i * SHARERS + threadIdx.x % SHARERS) * 4;
    }

    DEVICE Ring ring() const
    {
        return {shape, status.all};
    }

    DEVICE int head_of(int column) const
    {
        return column >> params.column_bits;
    }

    DEVICE RingCopy &copy() const
    {
        return *reinterpret_cast<RingCopy *>(shared_memory() + params.ring_offset);
    }

    DEVICE Page &page(unsigned column) const
    {
        return in_global(status.pages)[column / NARROW];
    }

    const Params &params;
    const op_shape &shape;
    const Part &part;
    RingStatus &status;
    float gate = 0; // of an entry
};

} // namespace recurd::decode

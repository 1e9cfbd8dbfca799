// A decode block's side of its sequence's ring, which ring.cuh describes.
//
// The state in memory meets each row's k and q in the tiles. Entry j adds (k_j.x) u_j to S'x, so
// half a warp finds the overlaps k_j.x of each entry, and a thread then sums each column.
#pragma once

#include "kernels/cuda/decode/tile.cuh"

namespace recurd::decode
{

struct alignas(16) RingCopy {
    float keys[RING_ENTRIES][K];
    float weights[RING_ENTRIES]; // the decay since each entry
    Decay decay;                 // since the state in memory
};

DEVICE RingCopy &ring_copy()
{
    __shared__ RingCopy copy;
    return copy;
}

template <class Element>
class BlockRing
{
  public:
    DEVICE BlockRing(const Params &params, const Part &part) : params(params), part(part)
    {
    }

    DEVICE void locate(Slot slot)
    {
        const Ring ring(params.shape, slot.in(params.rings, params.ring_slot_bytes));
        pages = opaque(&ring.page(part.head, part.first_column));
        keys = opaque(ring.key(part.key_head, {}, 0));
    }

    // Sends to L2 for all that the block may read, whatever the cursor says.
    DEVICE void prefetch_all() const
    {
        constexpr int LINE = 128;
        const int offset = threadIdx.x * LINE;
        if (offset < divide_up(part.columns, NARROW) * int(sizeof(Page)))
            prefetch(reinterpret_cast<const char *>(pages) + offset);
        if (offset < RING_KEYS * key_floats(params.shape) * int(sizeof(float)))
            prefetch(reinterpret_cast<const char *>(keys) + offset);
    }

    DEVICE unsigned *arrivals(int input) const
    {
        const int earlier =
            (part.head - part.key_head * params.group) * divide_up(params.shape.value_dim, NARROW) +
            part.first_column / NARROW;
        return &in_global(pages)[-earlier].arrivals[input];
    }

    // Starts to load the cursor and the gates, a word to a lane.
    DEVICE void order_cursor(bool is_present)
    {
        word = is_present ? reinterpret_cast<const int *>(&page(0))[lane_index()] : 0;
    }

    // Decides whether to fold, and sends for the entries and their keys. Absent entries are zero. A
    // sequence that starts from zero folds at once, to overwrite what its slot holds.
    DEVICE void open(const Sequence &sequence, Slot slot)
    {
        const auto field = [&](int number) { return __shfl_sync(ALL_LANES, word, number); };
        const Cursor cursor{field(0), field(1), field(2), field(3)};
        count = cursor.count + min(cursor.drafted, sequence.accepted * sequence.per_token);
        const int phase = slot.number * 0x9e3779b9U >> 28; // an engine's slots may be evenly spaced
        const int capacity = params.staggers ? cursor.capacity(phase, 0) : RING_ENTRIES;
        folds = sequence.is_fresh || count + sequence.rows > capacity;
        settled = {folds ? 0 : count, 0, key_number(cursor, folds ? count : 0),
                   folds ? !sequence.is_fresh : cursor.has_folded};
        const int j = threadIdx.x / (NARROW / 4), column = threadIdx.x % (NARROW / 4) * 4;
        static_assert(THREADS * 4 == RING_ENTRIES * NARROW);
#pragma unroll 1
        for (int first = 0; first < part.columns; first += NARROW)
            copy_async<PIECE_BYTES>(shared_address(copied_entry(j, first + column)),
                                    &page(first).u[j][column], j < count);
        for_own_entries([&](int j) {
#pragma unroll
            for (int i = 0; i < 2; i++) {
                const int channel = quad_row<Element>(i);
                if (j < count)
                    copy_async<PIECE_BYTES>(shared_address(ring_copy().keys[j] + channel),
                                            key(cursor, j) + channel,
                                            channel < key_floats(params.shape));
            }
        });
    }

    // By one warp, whose lanes each sum the gates from their own on. A barrier must follow.
    DEVICE void weigh() const
    {
        static_assert(offsetof(Page, gates) == (WARP - RING_ENTRIES) * sizeof word);
        const float gate = __int_as_float(__shfl_xor_sync(ALL_LANES, word, RING_ENTRIES));
        float sum = lane_index() < count ? gate : 0;
#pragma unroll
        for (int distance = 1; distance < RING_ENTRIES; distance *= 2)
            sum += __shfl_down_sync(ALL_LANES, sum, distance);
        const Decay decay = Decay::of(sum);
        if (lane_index() == 0)
            ring_copy().decay = decay;
        else if (lane_index() <= RING_ENTRIES)
            ring_copy().weights[lane_index() - 1] = decay(1);
    }

    // Takes the entries into the tile from the block's column `first` on.
    DEVICE void fold(Tile<Element> &tile, int first) const
    {
        tile.shrink(ring_copy().decay);
#pragma unroll 2
        for (int j = 0; j < count; j++)
            tile.add(Channels<Element>(ring_copy().keys[j]),
                     scaled(load_quad(copied_entry(j, first + first_lane_column())),
                            ring_copy().weights[j]));
    }

    // Once the rows are staged, which follow the committed entries, and the copies have been
    // awaited. A barrier must follow.
    DEVICE void find_overlaps(const Sequence &sequence) const
    {
#pragma unroll 1
        for (int r = 0; r < sequence.rows; r++) {
            const Channels<Element> k(staged_row(r).vectors[OP_K]), q(staged_row(r).vectors[OP_Q]);
            for_own_entries([&](int j) {
                const int own_row = j - settled.count;
                const Channels<Element> key(
                    own_row < 0 ? ring_copy().keys[j] : staged_row(min(own_row, r)).vectors[OP_K]);
                const float2 overlaps{key.dot(k), key.dot(q)};
                if (row_lane() == 0)
                    staged_row(r).overlaps[j] = overlaps;
            });
        }
    }

    // Appends the rows' keys and gates, and counts them as committed, or else as a draft. The whole
    // block must have read the old cursor and gates.
    DEVICE void append(const Sequence &sequence, int warp) const
    {
        const int column = lane_index() * NARROW;
        if (warp == OP_K && part.leads(params) && 4 * lane_index() < key_floats(params.shape))
#pragma unroll 1
            for (int r = 0; r < sequence.rows; r++)
                store_quad(key(settled, settled.count + r) + 4 * lane_index(),
                           load_quad(staged_row(r).vectors[OP_K] + 4 * lane_index()));
        if (warp != GATE_WARP || column >= part.columns)
            return;
#pragma unroll 1
        for (int r = 0; r < sequence.rows; r++)
            page(column).gates[settled.count + r] = staged_row(r).gate.log;
        const int drafted = sequence.is_draft ? sequence.rows : 0;
        page(column).cursor = {settled.count + sequence.rows - drafted, drafted, settled.first_key,
                               settled.has_folded};
        if (sequence.is_fresh)
            page(column).reset_arrivals();
    }

    // Takes one of the block's columns through the rows, and appends their u. take_row(r, S'k and
    // S'q, k.q) returns that of row r.
    template <class TakeRow>
    DEVICE void solve(const Sequence &sequence, int column, TakeRow take_row) const
    {
        float u[RING_ENTRIES] = {};
        if (!folds)
#pragma unroll
            for (int j = 0; j < RING_ENTRIES; j++)
                u[j] = copied_entry(0, column)[j * NARROW] * ring_copy().weights[j];
        const float state_weight = folds ? 1 : ring_copy().decay(1);
        float since_start = 1; // the decay over the rows so far
#pragma unroll 1
        for (int r = 0; r < sequence.rows; r++) {
            StagedRow &row = staged_row(r);
            float2 along{row.products[column].x * state_weight,
                         row.products[column].y * state_weight};
            const auto add = [&](int j, float entry) {
                along = {fmaf(row.overlaps[j].x, entry, along.x),
                         fmaf(row.overlaps[j].y, entry, along.y)};
            };
#pragma unroll
            for (int j = 0; j < RING_ENTRIES; j++)
                add(j, u[j]);
            along = {along.x * since_start, along.y * since_start};
#pragma unroll 1
            for (int earlier = 0; earlier < r; earlier++) {
                float &entry = staged_row(earlier).vectors[OP_V][column];
                add(settled.count + earlier, entry);
                entry = row.gate.decay(entry);
            }
            const float own = take_row(r, along, row.overlaps[settled.count + r].y);
            page(column).u[settled.count + r][column % NARROW] = own;
            if (r + 1 < sequence.rows)
                row.vectors[OP_V][column] = own; // in the place of v
            since_start = row.gate.decay(since_start);
        }
    }

    Cursor settled; // after the fold, if there is one, and before the step's rows
    int count;      // of the entries that the block found, with any accepted draft
    bool folds;

  private:
    // Those whose keys this half of a warp takes.
    template <class Visit>
    DEVICE static void for_own_entries(Visit visit)
    {
#pragma unroll
        for (int first = 0; first < RING_ENTRIES; first += THREADS / ROW_LANES)
            visit(first + threadIdx.x / ROW_LANES);
    }

    // The entries follow the staged rows, page by page.
    DEVICE float *copied_entry(int j, unsigned column) const
    {
        return reinterpret_cast<float *>(&staged_row(params.longest * params.per_token)) +
               (column / NARROW * RING_ENTRIES + j) * NARROW + column % NARROW;
    }

    DEVICE static int key_number(const Cursor &cursor, int j)
    {
        const int number = cursor.first_key + j;
        return number < RING_KEYS ? number : number - RING_KEYS;
    }

    DEVICE float *key(const Cursor &cursor, int j) const
    {
        return in_global(keys) + key_number(cursor, j) * key_floats(params.shape);
    }

    DEVICE Page &page(unsigned column) const
    {
        return in_global(pages)[column / NARROW];
    }

    const Params &params;
    const Part part;
    Page *pages; // the block's
    float *keys; // its key head's
    int word;    // of the first page's beginning
};

} // namespace recurd::decode

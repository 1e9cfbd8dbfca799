// The work of a decode block. Its loads all start at once; its warps then stage the rows, and take
// their tiles through them, as recurrent/step.cuh has them.
#pragma once

#include "kernels/cuda/decode/block_ring.cuh"
#include "kernels/cuda/decode/gate.cuh"
#include "kernels/cuda/decode/vector.cuh"

namespace recurd::decode
{

// So many of a warp's tiles are on their way at once. Several rows need the shared memory.
HOST_DEVICE constexpr int tiles_ahead(bool is_one_row)
{
    return is_one_row ? 2 : 1;
}

// The state's elements are of type Element, and those of the inputs of type T.
template <class Element, class T, bool DEFERS, bool ONE_ROW>
class Decoder
{
  public:
    DEVICE explicit Decoder(const Params &params)
        : params(params), part(params), warp(warp_index()), band(params, part),
          vector(params, part, min(warp, int(OP_V))), gates(params.gates), ring(params, part)
    {
    }

    // The kernel before may yet change the slot, so the loads go by a guess, which is then checked.
    DEVICE void run()
    {
        const int index = part.sequence;
        const bool is_early = index < params.ahead;
        const auto slot_of = [&](int sequence) {
            return is_early ? Slot::guess(params, sequence) : Slot::of(params, sequence);
        };
        let_next_kernel_start();
        if (DEFERS && part.columns <= 0)
            return;
        if (!is_early)
            await_last_kernel();
        if (looks_ahead())
            later = slot_of(index + params.ahead);
        slot = slot_of(index);
        sequence = Sequence::of_one_row(index);
        locate();
        if (is_early)
            prefetch_all();
        await_last_kernel();
        if (!ONE_ROW) {
            sequence = Sequence::look_up(params, index);
            locate();
        }
#pragma unroll 1
        for (;;) {
            // If every lane loaded the slot, the compiler would wait for it at once.
            const int actual = lane_index() == 0 ? Slot::of(params, opaque(index)).number : 0;
            order();
            if (__builtin_expect(slot.number == uniform(actual), true))
                break;
            await_copies();
            slot.number = uniform(actual);
            locate();
        }
        if (__builtin_expect(!slot.exists(params) || (sequence.is_draft && sequence.tokens == 0),
                             false))
            return clear_outputs();
        DEFERS ? defer() : update();
    }

  private:
    using Tile = decode::Tile<Element>;
    using Channels = decode::Channels<Element>;

    static constexpr int TILES_AHEAD = tiles_ahead(ONE_ROW);

    // Finds the addresses, before the wait for the kernel ahead if it can.
    DEVICE void locate()
    {
        if (warp == GATE_WARP)
            gates.locate(part, sequence);
        else
            vector.locate(sequence, slot);
        if (DEFERS)
            ring.locate(slot);
        initial = opaque(slot.in(params.initial, params.slot_bytes));
    }

    // Sends to L2 for what the block will read of its slot.
    DEVICE void prefetch_all() const
    {
        if (DEFERS && slot.exists(params)) {
            if (warp != GATE_WARP)
                vector.prefetch_window();
            ring.prefetch_all();
        }
        if (threadIdx.x == 0)
            prefetch_band(slot);
    }

    DEVICE void prefetch_band(Slot of) const
    {
        const int column_bytes = params.shape.key_dim * sizeof(Element);
        if (params.initial && of.exists(params))
            prefetch_bytes(
                in_slot(of.in(params.initial, params.slot_bytes), part.first_value * column_bytes),
                part.columns * column_bytes);
    }

    // Whether this thread sends for the same band of a later sequence. With a ring that is slower.
    DEVICE bool looks_ahead() const
    {
        return !DEFERS && threadIdx.x == OP_V * WARP &&
               part.sequence + params.ahead < params.sequences;
    }

    // Of this lane's part of the tile from the block's column `first` on.
    DEVICE uint32_t room(unsigned first) const
    {
        return own_piece(params, first / NARROW % TILES_AHEAD * Tile::PIECES);
    }

    DEVICE void order_tile(int first) const
    {
        if (first < part.columns)
            Tile::order(room(first), band, initial, first, is_present());
        commit_copies();
    }

    DEVICE bool is_present() const
    {
        return slot.exists(params) && !sequence.is_fresh;
    }

    // Calls visit(tile, the block's column at which its page starts) on each of the warp's tiles.
    template <class Visit>
    DEVICE void for_each_tile(Visit visit) const
    {
        int first = 0;
#pragma unroll 1
        do {
            await_groups_but<TILES_AHEAD - 1>();
            Tile tile(room(first));
            order_tile(first + TILES_AHEAD * NARROW);
            visit(tile, first);
        } while ((first += NARROW) < part.columns);
    }

    // The small loads go first, since they would otherwise queue behind the state. The loop is
    // kept, or the compiler would move a wait for those loads ahead of the copies.
    DEVICE void order()
    {
        if (DEFERS)
            ring.order_cursor(is_present());
        if (warp == GATE_WARP)
            gates.order();
        else
            vector.order(sequence, is_present());
#pragma unroll 1
        for (int tile = 0; tile < opaque(TILES_AHEAD); tile++)
            order_tile(tile * NARROW);
    }

    DEVICE void stage()
    {
        if (warp == GATE_WARP)
            gates.stage(sequence);
        else
            vector.stage(sequence);
    }

    DEVICE void store(Tile &tile, int first) const
    {
        tile.store(band, slot.in(params.final, params.slot_bytes), first);
    }

    DEVICE void update()
    {
        stage();
        if (looks_ahead())
            prefetch_band(later);
        T *const outputs = opaque(first_output());
        __syncthreads();
        for_each_tile([&](Tile &tile, int first) {
            const int column = first + own_column();
#pragma unroll 1
            for (int r = 0; r < sequence.rows; r++) {
                const Channels k(staged_row(r).vectors[OP_K]), q(staged_row(r).vectors[OP_Q]);
                const Step step = take_row(r, column, tile.times(k, q), k.dot(q));
                tile.update(staged_row(r).gate.decay, k, gather(step.u));
                if (ONE_ROW && params.final)
                    store(tile, first);
                if (writes_own_column() && band.has(first))
                    store_output(outputs, r, column, step.o);
            }
            if (!ONE_ROW && params.final)
                store(tile, first);
        });
    }

    DEVICE void defer()
    {
        ring.open(sequence, slot);
        stage();
        if (warp == GATE_WARP)
            ring.weigh();
        const unsigned arrival = arrive();
        if (ring.folds)
            await_copies(); // every warp needs all the entries
        __syncthreads();
        for_each_tile([&](Tile &tile, int first) {
            if (__builtin_expect(ring.folds, false)) {
                ring.fold(tile, first);
                if (ring.count > 0 || sequence.is_fresh)
                    store(tile, first);
            }
#pragma unroll 1
            for (int r = 0; r < sequence.rows; r++) {
                StagedRow &row = staged_row(r);
                const float2 products =
                    tile.times(Channels(row.vectors[OP_K]), Channels(row.vectors[OP_Q]));
                if (writes_own_column())
                    row.products[first + own_column()] = products;
            }
        });
        ring.append(sequence, warp);
        T *const outputs = opaque(first_output());
        await_copies();
        ring.find_overlaps(sequence);
        __syncthreads();
        if (const int column = THREADS - 1 - threadIdx.x; column < part.columns)
            ring.solve(sequence, column, [&](int r, float2 along, float overlap) {
                const Step step = take_row(r, column, along, overlap);
                store_output(outputs, r, column, step.o);
                return step.u;
            });
        if (__shfl_sync(ALL_LANES, arrival, 0) == part.readers - 1)
            vector.keep_window(sequence);
    }

    // Of the blocks that read a window, the last to have it moves it on. Returns to the warp's
    // first lane how many came before; a warp that has its window to itself counts as the last.
    DEVICE unsigned arrive() const
    {
        const unsigned last = part.readers - 1, never = part.readers;
        if (warp == GATE_WARP || !vector.convolves())
            return never;
        if (warp == OP_V || sequence.is_fresh)
            return warp == OP_V || part.leads(params) ? last : never;
        if (sequence.tokens == 0)
            __threadfence(); // nothing has waited for the window
        __syncwarp();
        return lane_index() == 0 ? atomicInc(ring.arrivals(warp), last) : never;
    }

    // A row's u and output, in one column.
    struct Step {
        float u, o;
    };

    // From S'k, S'q and k.q, with S as it is before row r.
    DEVICE Step take_row(int r, int column, float2 along, float overlap) const
    {
        const StagedGate gate = staged_row(r).gate;
        const float v = staged_row(r).vectors[OP_V][column];
        const float u = gate.beta * (params.delta ? v - gate.decay(along.x) : v);
        return {u, params.scale * gate.decay(along.y, overlap * u)};
    }

    DEVICE int output_width() const
    {
        return params.shape.value_heads * params.shape.value_dim;
    }

    // Of the sequence's first token, in the block's first column.
    DEVICE T *first_output() const
    {
        return static_cast<T *>(params.output) +
               (int64_t(sequence.first_token) * output_width() + part.first_value);
    }

    // Only a token's last row has one.
    DEVICE void store_output(T *outputs, int r, int column, float o) const
    {
        const int token = ONE_ROW ? 0 : staged_row(r).gate.token;
        if (token < 0)
            return;
        if (__builtin_expect(params.finishes, false))
            o = finished(o, staged_row(r).vectors[OP_V][column], sequence.first_token + token,
                         column);
        in_global(outputs)[token * output_width() + column] = o;
    }

    DEVICE void clear_outputs() const
    {
        await_copies();
#pragma unroll 1
        for (int token = 0; token < sequence.tokens && int(threadIdx.x) < part.columns; token++)
            first_output()[token * output_width() + threadIdx.x] = 0.0f;
    }

    // Mamba2's (o + D x) silu(z).
    DEVICE float finished(float o, float x, int token, int column) const
    {
        const auto skip =
            fetch_element(params.skip, part.head,
                          params.skip.token_stride ? part.first_column + column : part.head);
        const auto z = fetch_element(params.z, token, part.first_value + column);
        return (o + skip[0] * x) * (params.z.data ? silu(z[0]) : 1);
    }

    const Params &params;
    const Part part;
    const int warp;
    const LaneBand<Element> band;
    Slot slot, later;
    const void *initial; // the state in that slot
    Sequence sequence;
    Vector<T, DEFERS> vector;
    Gates gates;
    BlockRing<Element> ring;
};

} // namespace recurd::decode

// The second half of a decode block's work: its warps take their tiles through the staged rows.
#pragma once

#include "kernels/cuda/decode/block_ring.cuh"
#include "kernels/cuda/decode/tile.cuh"

namespace recurd::decode
{

// Sends to L2 for the first tiles of a sequence's block. The slot may still change, and is only a
// guess.
template <class Element>
DEVICE void prefetch_start(const Params &params, const op_shape &shape, const Part &part,
                           int sequence)
{
    const int slot =
        params.slots ? __ldcg(params.slots + sequence * params.slots_stride) : sequence;
    if (!params.initial || !Sequence::is_slot(params, slot))
        return;
    if (params.rings && threadIdx.x == 0)
        prefetch(&Ring(shape, in_slot(params.rings, slot * params.ring_slot_bytes))
                      .page(part.first_head, part.first_column));
    Tile<Element>::prefetch_tile({params, shape, part, params.initial, slot, first_tile()});
}

// The state's elements are of type Element, and those of the inputs of type T.
template <class Element, class T>
class Decoder
{
  public:
    DEVICE Decoder(const Params &params, const Launch &launch, Notes &notes)
        : params(params), launch(launch), shape(launch.call.shape), part(notes.part),
          sequence(notes.sequence), ring(params, launch.call.shape, notes.part, notes.ring)
    {
    }

    DEVICE void run()
    {
        const float trouble = params.defers ? defer() : update();
        if (__builtin_expect(params.reports, false))
            report(trouble);
    }

    DEVICE void clear_outputs() const
    {
        for_each_column([&](int column, int) {
#pragma unroll 1
            for (int token = 0; token < sequence.tokens; token++)
                output(token, column) = 0.0f;
        });
    }

  private:
    using Tile = decode::Tile<Element>;

    static constexpr int ENTRY_BYTES = RING_ENTRIES * TILE_COLUMNS * sizeof(float); // of a tile
    static_assert(MOST_WARPS / FEWEST_WARPS * ENTRY_BYTES <= Tile::BYTES);

    DEVICE int rows() const
    {
        return sequence.tokens * params.per_token;
    }

    DEVICE uint32_t buffer() const
    {
        return Tile::buffer_of(params);
    }

    // `first` is a tile's first column, here and below.
    DEVICE void order_tile(int first) const
    {
        Tile::order(params, shape, part, sequence, first);
    }

    DEVICE void store(Tile &tile, int first) const
    {
        const Stretch<Element> to(params, shape, part, params.final, sequence.slot, first);
        tile.store(to.data, shape.key_dim, to.count);
    }

    // Takes each tile through the rows, as recurrent/step.cuh has them. Like defer(), it returns
    // NaN if this thread has seen that the state is not finite.
    DEVICE float update()
    {
        float trouble = 0;
#pragma unroll 1
        for (int first = first_tile(); first < part.columns; first += tile_step()) {
            Tile tile;
            await_copies();
            tile.take(buffer(), shape.key_dim);
            order_tile(first + tile_step());
            if (__builtin_expect(params.rings && ring.has_entries(), false))
                ring.fold(tile, first + Tile::first_column());
            const int column = first + Tile::own_column();
#pragma unroll 1
            for (int r = 0; r < rows(); r++) {
                StagedRow &row = staged_row(r);
                const auto [decay, beta] = row.gates[first >> params.column_bits];
                const auto products = tile.multiply(row.k, row.q);
                const float v = row.v[column];
                const float u = beta * (params.delta ? v - decay(products.along_key) : v);
                const float o =
                    decay(products.along_q, lane_sum<1, Tile::ROW_LANES>(products.overlap) * u);
                if (Tile::writes_column())
                    row.o[column] = o;
                tile.update(decay, row.k, Tile::gather(u));
            }
            if (params.final)
                store(tile, first);
            if (__builtin_expect(params.reports, false))
                trouble = fmaf(tile.size(), 0, trouble);
        }
        if (params.rings)
            ring.close(0, sequence.is_fresh);
        __syncwarp();
        for_each_column([&](int column, int) { store_outputs(column); });
        return trouble;
    }

    DEVICE float defer()
    {
        await_groups_but<1>(); // all but the ring's keys
#pragma unroll 1
        for (int first = first_tile(); first < part.columns; first += tile_step()) {
            Tile tile;
            tile.take(buffer(), shape.key_dim);
            const bool is_last = first + tile_step() >= part.columns;
            if (is_last)
                order_entries();
            else
                order_tile(first + tile_step());
            if (__builtin_expect(ring.is_folding(), false)) {
                ring.fold(tile, first + Tile::first_column());
                if (ring.has_entries() || sequence.is_fresh)
                    store(tile, first);
            }
            const int column = first + Tile::own_column();
            float weight = ring.weight(first);
#pragma unroll 1
            for (int r = 0; r < rows(); r++) {
                StagedRow &row = staged_row(r);
                weight = row.gates[first >> params.column_bits].decay(weight);
                const auto products = tile.multiply(row.k, row.q);

                // Without a delta term, the zero still passes on a state that is not finite.
                if (Tile::writes_column()) {
                    row.v[column] =
                        fmaf(products.along_key, params.delta ? -weight : 0, row.v[column]);
                    row.o[column] = products.along_q * weight;
                }
            }
            if (!is_last)
                await_copies();
        }
        commit_copies();
        await_groups_but<1>(); // all but the entries
        ring.find_overlaps(rows());
        ring.append(rows());
        ring.close(rows(), sequence.is_fresh);
        await_copies();
        __syncthreads();

        float trouble = 0;
        for_each_column([&](int column, int tile) {
            const uint32_t entries =
                buffer() + tile * ENTRY_BYTES + column % TILE_COLUMNS * sizeof(float);
            trouble += ring.solve(column, rows(), &shared_at<float>(entries));
            store_outputs(column);
        });
        return trouble;
    }

    // They take the place of a next tile.
    DEVICE void order_entries() const
    {
        uint32_t to = buffer();
#pragma unroll 1
        for (int first = first_tile(); first < part.columns; first += tile_step()) {
            ring.order_entries(to, first);
            to += ENTRY_BYTES;
        }
    }

    // Shares the columns of a warp's tiles out among its lanes: visit(column, the number of its
    // tile).
    template <class Visit>
    DEVICE void for_each_column(Visit visit) const
    {
        int tile = lane_index() / TILE_COLUMNS;
#pragma unroll 1
        for (int column = tile * tile_step() + first_tile() + lane_index() % TILE_COLUMNS;
             column < part.columns; column += 2 * tile_step(), tile += 2)
            visit(column, tile);
    }

    DEVICE T &output(int token, int column) const
    {
        const int64_t width = shape.value_heads * shape.value_dim;
        return in_global(static_cast<T *>(
            params.output))[(sequence.first_token + token) * width + (part.first_value + column)];
    }

    DEVICE void store_outputs(int column) const
    {
#pragma unroll 1
        for (int token = 0; token < sequence.tokens; token++) {
            const StagedRow &row = staged_row((token + 1) * params.per_token - 1);
            const float o = params.scale * row.o[column];
            output(token, column) = params.finishes ? finished(o, row.v[column], token, column) : o;
        }
    }

    // Mamba2's (o + D x) silu(z).
    DEVICE float finished(float o, float x, int token, int column) const
    {
        const Call &call = launch.call;
        const int head = column >> params.column_bits;
        const auto skip =
            fetch_skip<1>(call, part.first_head + head,
                          part.first_column + column - (head << params.column_bits), 1);
        const auto z = fetch_element(call.inputs[OP_Z], sequence.first_token + token,
                                     part.first_value + column);
        return (o + skip[0] * x) * (call.inputs[OP_Z].data ? silu(z[0]) : 1);
    }

    DEVICE void report(float trouble) const
    {
        const int64_t offset = sequence.slot * params.slot_bytes;
        Job job = state_of<true>(launch, sequence.index, part.first_head, offset);
        job.tokens = sequence.tokens;
        report_end(launch, job, trouble);
        if (part.first_value == 0 && threadIdx.x == 0)
            count_tokens(launch, job, offset);
        if (part.first_value == 0 && launch.fuses_conv)
            Conv(launch, sequence.index, offset).keep_spare(threadIdx.x, blockDim.x);
    }

    const Params &params;
    const Launch &launch;
    const op_shape &shape;
    const Part &part;
    const Sequence &sequence;
    const BlockRing ring;
};

} // namespace recurd::decode

// Bringing a block's rows into a stage, and its outputs out. One table per job describes every
// tensor, so that the same code serves all operators, types and alignments.
#pragma once

#include "kernels/cuda/block16/stage.cuh"
#include "kernels/cuda/primitives/gates.cuh"

#include <cstddef>

namespace recurd::blockwise
{

// A job's part of a head.
struct Span {
    int first;
    int count;
    int padded; // in the tile
};

// `tensor` is laid out like `input`.
template <class Tile>
DEVICE Source source_of(const Launch &launch, const Job &job, const advance_tensor &tensor,
                        op_input input, Span span, int tile_offset)
{
    const int size = tensor.data ? element_bytes(tensor.dtype) : 2;
    const int offset = launch.head_offset(input, job.head);
    Source source{};
    source.first = static_cast<const char *>(tensor.data) + (offset + span.first) * size;
    source.short_token_bytes = source.token_bytes = tensor.token_stride * size;
    source.step_bytes = (launch.head_offset(input, job.head, 1) - offset) * size;
    source.bytes = tensor.data ? max(0, min(span.count, span.padded)) * size : 0;
    source.padded_bytes = span.padded * size;
    source.tile_offset = tile_offset;
    source.tile_row_bytes = Tile::ROW_BYTES;
    const unsigned all =
        uintptr_t(source.first) | source.token_bytes | source.step_bytes | source.bytes;
    source.grain = source.bytes == 0 || all % 16 == 0 ? 16 : all % 4 == 0 ? 4 : 2;
    if (source.grain == 16 && source.bytes == source.padded_bytes &&
        source.token_bytes == source.short_token_bytes)
        source.whole_bytes = source.bytes;
    return source;
}

// The preparing warps share this out before a job: this one is number `warp` of `warps`.
template <int K, Form FORM>
DEVICE void describe_job(const Launch &launch, Header<K, FORM> &header, int warp, int warps)
{
    using Tiles = typename Stage<K, FORM>::Tiles;
    const Call &call = launch.call;
    const op_shape &shape = call.shape;
    const Job &job = header.current.job;
    const int first_column = blockIdx.y * launch.slice_columns,
              columns = shape.value_dim - first_column;
    const Span keys{0, job.kind == Job::BLANK ? 0 : shape.key_dim, K};
    const Span values{first_column, job.kind == Job::STATE ? columns : 0, launch.slice_columns};

    const int thread = warp * WARP + (opaque(threadIdx.x) & (WARP - 1));
    const auto has_turn = [&](int index) { return thread == min(index % 4, warps - 1) * WARP; };
    const auto describe = [&](int index, bool used, auto &tile, op_input input, Span span) {
        using Tile = std::remove_reference_t<decltype(tile)>;
        if (has_turn(index))
            header.sources[index] =
                used ? source_of<Tile>(launch, job, call.inputs[input], input, span,
                                       shared_address(&tile) - shared_address(&header + 1))
                     : Source{};
    };
    Tiles &tiles = header.stage(call, 0).tiles;
    describe(KEYS, true, tiles.k, OP_K, keys);
    describe(QUERIES, launch.has_outputs(), tiles.q, OP_Q, keys);
    describe(VALUES, true, tiles.v, OP_V, values);
    describe(GATES, gates_channels(FORM), tiles.g, OP_G, keys);
    describe(DELTA_KEYS, FORM == Form::RANK_TWO, tiles.a, OP_A, keys);
    describe(WRITERS, FORM == Form::RANK_TWO, tiles.b, call.inputs[OP_KK].data ? OP_KK : OP_B,
             keys);
    describe(OUTPUT_GATES, FORM == Form::PER_HEAD && launch.has_outputs() && call.inputs[OP_Z].data,
             tiles.z, OP_Z, values);
    if (has_turn(SOURCE_COUNT)) {
        const advance_tensor output{call.output, call.inputs[OP_Q].dtype,
                                    shape.value_heads * shape.value_dim};
        header.outputs = source_of<decltype(tiles.v)>(launch, job, output, OP_V,
                                                      {first_column, columns, launch.slice_columns},
                                                      offsetof(Tiles, v));
    }

    const ChannelParameter parameter(launch, job.sequence, job.head);
#pragma unroll 1
    for (int i = thread; i < (gates_channels(FORM) ? K : WIDEST); i += warps * WARP)
        if constexpr (gates_channels(FORM))
            header.parameters[i] = i < keys.count ? parameter[i] : 0;
        else
            header.parameters[i] =
                fetch_skip<1>(call, job.head, first_column + i, values.count - i)[0];
}

// A block's rows, for one warp. Eight lanes take neighbouring parts of a row, and each has four
// rows.
class BlockRows
{
  public:
    // Of the job's rows from `first` on, `count` exist.
    DEVICE BlockRows(const Job &job, int per_token, int first, int count)
        : lane(opaque(threadIdx.x) & (WARP - 1)), per_token(per_token), count(count)
    {
        if (per_token == 1)
            place(job.first_token, first, 1);
        else
            place(job.first_token, first, per_token);
    }

    // Starts the copies, and fills the rest of each tile with zeros.
    template <class Tiles>
    DEVICE void load(const Source *sources, Tiles &tiles) const
    {
        bool unfinished = count < BLOCK;
        if (__builtin_expect(count == BLOCK, true)) {
            unfinished |= !copy_whole(sources[KEYS], tiles.k);
            unfinished |= !copy_whole(sources[QUERIES], tiles.q);
            unfinished |= !copy_whole(sources[GATES], tiles.g);
            unfinished |= !copy_whole(sources[DELTA_KEYS], tiles.a);
            unfinished |= !copy_whole(sources[WRITERS], tiles.b);
            unfinished |= !copy_whole(sources[VALUES], tiles.v);
            unfinished |= !copy_whole(sources[OUTPUT_GATES], tiles.z);
        }
        if (__builtin_expect(!unfinished, true))
            return;
#pragma unroll 1
        for (int i = 0; i < SOURCE_COUNT; i++) {
            if (sources[i].padded_bytes == 0 || (count == BLOCK && sources[i].whole_bytes > 0))
                continue;
            const Source source = sources[i];
            if (source.grain == 16)
                copy<uint4>(source, shared_address(&tiles));
            else if (source.grain == 4)
                copy<uint32_t>(source, shared_address(&tiles));
            else
                copy<uint16_t>(source, shared_address(&tiles));
        }
    }

    // Those rows that end a token.
    template <class Tile>
    DEVICE void store(const Source &outputs, Tile &tile) const
    {
        if (__builtin_expect(outputs.grain == 16, true))
            store_in<uint4>(outputs, tile);
        else
            store_in<uint16_t>(outputs, tile);
    }

  private:
    static constexpr int OWN_ROWS = 4, LINE = 128;

    DEVICE int lane_row(int i) const
    {
        return lane / 8 + 4 * i;
    }

    DEVICE void place(int first_token, int first, int rows_per_token)
    {
#pragma unroll
        for (int i = 0; i < OWN_ROWS; i++) {
            const Row row(first_token, first + lane_row(i), rows_per_token);
            tokens[i] = row.token;
            steps[i] = row.step;
        }
    }

    // Returns false if the source is not that simple.
    template <class Tile>
    DEVICE bool copy_whole(const Source &source, Tile &tile) const
    {
        if constexpr (Tile::DATA_BYTES == 0)
            return true;
        const int bytes = source.whole_bytes;
        const bool is_full = Tile::DATA_BYTES == LINE || bytes == Tile::DATA_BYTES; // or else half
        if (bytes == 0)
            return source.padded_bytes == 0;
        const char *first = source.first + lane % 8 * 16;
        const uint32_t token_bytes = source.short_token_bytes, step_bytes = source.step_bytes;
        const uint32_t to = shared_address(&tile) + lane_row(0) * Tile::ROW_BYTES + lane % 8 * 16;
        const char *rows[OWN_ROWS];
#pragma unroll
        for (int i = 0; i < OWN_ROWS; i++)
            rows[i] = first + uint64_t(tokens[i]) * token_bytes + uint64_t(steps[i]) * step_bytes;
#pragma unroll
        for (int byte = 0; byte < Tile::DATA_BYTES; byte += LINE)
            if (2 * byte < Tile::DATA_BYTES || is_full)
#pragma unroll
                for (int i = 0; i < OWN_ROWS; i++)
                    copy_async<16>(to + 4 * i * Tile::ROW_BYTES + byte, rows[i] + byte);
        return true;
    }

    template <class Grain>
    DEVICE void copy(const Source &source, uint32_t tiles) const
    {
        const char *rows[OWN_ROWS];
#pragma unroll
        for (int i = 0; i < OWN_ROWS; i++)
            rows[i] = source.first + tokens[i] * source.token_bytes + steps[i] * source.step_bytes;
        const uint32_t tile = tiles + source.tile_offset + lane_row(0) * source.tile_row_bytes;
#pragma unroll 1
        for (int byte = lane % 8 * sizeof(Grain); byte < source.padded_bytes;
             byte += 8 * sizeof(Grain))
#pragma unroll
            for (int i = 0; i < OWN_ROWS; i++) {
                const uint32_t to = tile + 4 * i * source.tile_row_bytes + byte;
                if (lane_row(i) >= count || byte >= source.bytes)
                    shared_at<Grain>(to) = {};
                else if constexpr (sizeof(Grain) >= 4)
                    copy_async<sizeof(Grain)>(to, rows[i] + byte);
                else
                    shared_at<Grain>(to) = *reinterpret_cast<const Grain *>(rows[i] + byte);
            }
    }

    template <class Grain, class Tile>
    DEVICE void store_in(const Source &outputs, Tile &tile) const
    {
        char *first = in_global(const_cast<char *>(outputs.first));
        const uint32_t token_bytes = outputs.short_token_bytes;
        const int bytes = outputs.bytes;
#pragma unroll 1
        for (int byte = lane % 8 * sizeof(Grain); byte < bytes; byte += 8 * sizeof(Grain)) {
            Grain parts[OWN_ROWS];
#pragma unroll
            for (int i = 0; i < OWN_ROWS; i++)
                parts[i] =
                    shared_at<Grain>(shared_address(&tile) + lane_row(i) * tile.ROW_BYTES + byte);
#pragma unroll
            for (int i = 0; i < OWN_ROWS; i++)
                if (lane_row(i) < count && steps[i] + 1 == per_token)
                    *reinterpret_cast<Grain *>(first + byte + uint64_t(tokens[i]) * token_bytes) =
                        parts[i];
        }
    }

    const int lane;
    const int per_token;
    const int count;
    uint32_t tokens[OWN_ROWS];
    uint32_t steps[OWN_ROWS];
};

} // namespace recurd::blockwise

// Bringing a block's rows into a stage. One table per job describes every tensor, so that one short
// loop serves all operators, types and alignments.
#pragma once

#include "kernels/cuda/blockwise_stage.cuh"

#include <cstddef>

namespace recurd::blockwise
{

// `count` of the tile's `columns` are real, from the head's channel `first` on.
template <class Tile>
DEVICE Source source_of(const advance &call, const Job &job, op_input input, int tile_offset,
                        int columns, int first, int count)
{
    const advance_tensor &tensor = call.inputs[input];
    const int size = tensor.data ? element_bytes(tensor.dtype) : 2;
    const int offset = head_offset(call.shape, input, job.head);
    Source source{static_cast<const char *>(tensor.data) + (offset + first) * size,
                  tensor.token_stride * size,
                  (head_offset(call.shape, input, job.head, 1) - offset) * size,
                  tensor.data && job.kind != Job::BLANK ? min(count, columns) * size : 0,
                  columns * size,
                  tile_offset,
                  Tile::ROW_BYTES};
    const unsigned all =
        uintptr_t(source.first) | source.token_bytes | source.step_bytes | source.bytes;
    source.grain = source.bytes == 0 || all % 16 == 0 ? 16 : all % 4 == 0 ? 4 : 2;
    return source;
}

// The whole thread block calls this before a job, and then waits for itself.
template <int K, Form FORM>
DEVICE void describe_job(const Launch &launch, Header<K> &header)
{
    using Tiles = typename Stage<K, FORM>::Tiles;
    const advance &call = launch.call;
    const Job &job = header.job;
    const int key_dim = call.shape.key_dim, first_column = blockIdx.y * launch.slice_columns;
    const int columns = job.kind == Job::STATE ? call.shape.value_dim - first_column : 0;
    const auto keys = [&](op_input input, int tile_offset) {
        return source_of<Tile<K>>(call, job, input, tile_offset, K, 0, key_dim);
    };
    const auto values = [&](op_input input, int tile_offset) {
        return source_of<Tile<WIDEST>>(call, job, input, tile_offset, launch.slice_columns,
                                       first_column, columns);
    };
    if (threadIdx.x == 0) {
        Source *sources = header.sources;
        *sources++ = keys(OP_K, offsetof(Tiles, k));
        if (launch.has_outputs())
            *sources++ = keys(OP_Q, offsetof(Tiles, q));
        if (gates_channels(FORM))
            *sources++ = source_of<Tile<K, 4>>(call, job, OP_G, offsetof(Tiles, g), K, 0, key_dim);
        if (FORM == Form::RANK_TWO) {
            *sources++ = keys(OP_A, offsetof(Tiles, a));
            *sources++ = keys(call.inputs[OP_KK].data ? OP_KK : OP_B, offsetof(Tiles, b));
        }
        *sources++ = values(OP_V, offsetof(Tiles, v));
        if (FORM == Form::PER_HEAD && launch.has_outputs() && call.inputs[OP_Z].data)
            *sources++ = values(OP_Z, offsetof(Tiles, z));
        if (sources < header.sources + MAX_SOURCES)
            sources->padded_bytes = 0;
    }
    const ChannelParameter parameter(call, job.sequence, job.head);
    for (int i = threadIdx.x; i < (gates_channels(FORM) ? K : WIDEST); i += blockDim.x)
        if constexpr (gates_channels(FORM))
            header.parameters[i] = i < key_dim && job.kind != Job::BLANK ? parameter[i] : 0;
        else
            header.parameters[i] = i < columns ? skip_weight(call, job.head, first_column + i) : 0;
}

// Eight lanes take neighbouring parts of a row, and each has four rows.
class BlockLoader
{
  public:
    // Of the job's rows from `first` on, `count` exist.
    DEVICE BlockLoader(const Job &job, int per_token, int first, int count)
        : present(count - own_row(0))
    {
#pragma unroll
        for (int i = 0; i < OWN_ROWS; i++) {
            const Row row(job.first_token, first + own_row(i), per_token);
            tokens[i] = row.token;
            steps[i] = row.step;
        }
    }

    // Starts the copies, and fills the rest of each tile with zeros.
    DEVICE void load(const Source *sources, uint32_t tiles) const
    {
#pragma unroll 1
        for (int i = 0; i < MAX_SOURCES && sources[i].padded_bytes > 0; i++) {
            const Source source = sources[i];
            if (__builtin_expect(source.grain == 16, true))
                copy<uint4>(source, tiles);
            else if (source.grain == 4)
                copy<uint32_t>(source, tiles);
            else
                copy<uint16_t>(source, tiles);
        }
    }

  private:
    static constexpr int OWN_ROWS = 4;

    DEVICE static int own_row(int i)
    {
        return lane_index() / 8 + 4 * i;
    }

    template <class Grain>
    DEVICE void copy(const Source &source, uint32_t tiles) const
    {
        const char *rows[OWN_ROWS];
#pragma unroll
        for (int i = 0; i < OWN_ROWS; i++)
            rows[i] = source.first + tokens[i] * source.token_bytes + steps[i] * source.step_bytes;
        const uint32_t tile = tiles + source.tile_offset + own_row(0) * source.tile_row_bytes;
#pragma unroll 1
        for (int byte = lane_index() % 8 * sizeof(Grain); byte < source.padded_bytes;
             byte += 8 * sizeof(Grain))
#pragma unroll
            for (int i = 0; i < OWN_ROWS; i++) {
                const uint32_t to = tile + 4 * i * source.tile_row_bytes + byte;
                if (4 * i >= present || byte >= source.bytes)
                    shared_at<Grain>(to) = {};
                else if constexpr (sizeof(Grain) >= 4)
                    copy_async<sizeof(Grain)>(to, rows[i] + byte);
                else
                    shared_at<Grain>(to) = *reinterpret_cast<const Grain *>(rows[i] + byte);
            }
    }

    int tokens[OWN_ROWS];
    int steps[OWN_ROWS];
    int present;
};

} // namespace recurd::blockwise

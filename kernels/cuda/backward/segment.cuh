// What a block of a scan takes: 64 columns of one head's state, or of its gradient, through one
// segment of a sequence. A warp holds 16 of the columns, transposed, in accumulators. The two
// directions do not depend on each other, and share a launch.
//
// A sequence is one segment unless that would leave the card idle. A segment maps the state by
// S_end = M S_start + N, and its gradient by dS_start = M' dS_end + N_d. A first launch
// *summarises*: it finds N and N_d by scanning from zero, and M by scanning from the identity with
// no values. The correction chains them in fp32, and every segment then runs from its true start.
#pragma once

#include "kernels/cuda/backward/tile.cuh"

namespace recurd::gradients
{

// The matrices of a cut come in this order. M is followed by M'.
enum Scanned {
    STATE,
    GRADIENT,
    MAP
};

constexpr int BAND_SLICES = THREADS / WARP;

// A column of a segment's N, N_d or M. The correction replaces the first two by the segment's
// starts.
DEVICE float *cut_column(const Pass &pass, int matrix, int segment, int scanned, int column)
{
    const int64_t first =
        (int64_t(matrix) * pass.segments + segment) * 2 * (pass.slices + pass.parts);
    return pass.cuts + ((first + scanned * pass.slices) * BLOCK + column) * pass.parts * BLOCK;
}

// The blocks for one segment of one head.
HOST_DEVICE int count_bands(const Pass &pass, bool summarises)
{
    return 2 * divide_up(pass.slices, BAND_SLICES) + (summarises ? pass.parts / BAND_SLICES : 0);
}

// `PERMUTED` says whether a part's channels are in the order of channel_of_column().
template <int PARTS, bool PERMUTED>
struct Segment {
    const Pass &pass;
    const backward_call &call;
    const bool summarises;
    bool backwards;
    int scanned, matrix, sequence, head, number, first_column, slice;
    piece rows;      // of the segment
    int first_chunk; // likewise
    float state[PARTS][8] = {};

    DEVICE Segment(const Pass &pass, bool summarises)
        : pass(pass), call(pass.call), summarises(summarises)
    {
        const unsigned bands = divide_up(pass.slices, BAND_SLICES),
                       all = count_bands(pass, summarises);
        const unsigned band = blockIdx.x % all, outer = blockIdx.x / all;
        scanned = min(band / bands, unsigned(MAP));
        first_column = (band - scanned * bands) * BAND_SLICES * BLOCK;
        slice = first_column / BLOCK + warp_index();
        backwards = scanned == GRADIENT;
        number = outer % pass.segments;
        matrix = outer / pass.segments;
        sequence = matrix / call.shape.value_heads;
        head = matrix % call.shape.value_heads;
        await_earlier_kernels();

        rows = whole_sequence(&call, sequence, call.steps);
        const int share = divide_up(divide_up(rows.count, CHUNK_ROWS), pass.segments);
        first_chunk = first_piece(&call, sequence, call.steps, CHUNK_ROWS) + number * share;
        rows.first += number * share * CHUNK_ROWS;
        rows.count = max(min(rows.count - number * share * CHUNK_ROWS, share * CHUNK_ROWS), 0);
    }

    DEVICE void start()
    {
        if (scanned == MAP)
            for_each_element(1, -1, [](float &x, int off_diagonal) { x = off_diagonal == 0; });
        else if (!summarises)
            for_each_in(pass.segments > 1, backwards ? call.d_final : call.initial,
                        [](float &x, float from) { x = from; });
    }

    DEVICE void finish()
    {
        if (scanned == MAP) {
            float *transpose = cut_column(pass, matrix, number, MAP, PARTS * BLOCK);
            for_each_element(PARTS * BLOCK, 1, [&](float x, int index) { transpose[index] = x; });
        }
        if (summarises || (backwards && number == 0))
            for_each_in(summarises, call.d_initial, [](float x, float &to) { to = x; });
    }

  private:
    // Visits the lane's elements that lie within K and V, with their place in a matrix.
    template <class Visit>
    DEVICE void for_each_element(int channel_stride, int column_stride, Visit visit)
    {
        constexpr int NEXT = PERMUTED ? 2 : 1,
                      FAR = PERMUTED ? 1 : 8; // to a fragment's other columns
        const int channel = opaque(lane_index() % 4 * 2 * NEXT),
                  column = slice * BLOCK + fragment_row(0);
        const int channels = call.shape.key_dim - channel,
                  first = channel * channel_stride + column * column_stride;
        const int columns = (scanned == MAP ? call.shape.key_dim : call.shape.value_dim) - column;
#pragma unroll
        for (int part = 0; part < PARTS; part++)
#pragma unroll
            for (int i = 0; i < 8; i++) {
                const int down = part * BLOCK + i % 2 * NEXT + i / 4 * FAR, across = (i & 2) * 4;
                if (down < channels && across < columns)
                    visit(state[part][i], first + down * channel_stride + across * column_stride);
            }
    }

    // A matrix in a cut, or among the caller's states.
    template <class Float, class Visit>
    DEVICE void for_each_in(bool in_cut, Float *states, Visit visit)
    {
        if (!in_cut && !states)
            return;
        Float *first = in_cut ? cut_column(pass, matrix, number, scanned, 0)
                              : states + state_index(&call, sequence, head, 0, 0);
        const int caller_s_column = call.v_first ? call.shape.key_dim : 1;
        for_each_element(in_cut || call.v_first ? 1 : call.shape.value_dim,
                         in_cut ? PARTS * BLOCK : caller_s_column,
                         [&](float &x, int index) { visit(x, first[index]); });
    }
};

void correct_segments(Queue &queue, const Pass &pass);

// launch(blocks, summarises) queues one scan.
template <class Launch>
void queue_scans(Queue &queue, const Pass &pass, Launch launch)
{
    const unsigned segments = pass.call.sequences * pass.call.shape.value_heads * pass.segments;
    if (pass.segments > 1) {
        launch(segments * count_bands(pass, true), true);
        correct_segments(queue, pass);
    }
    launch(segments * count_bands(pass, false), false);
}

} // namespace recurd::gradients

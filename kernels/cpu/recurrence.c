#include "kernels/cpu/recurrence.h"

#include "protocol/dtype.h"

#include <string.h>

/* Some columns of a head's state, where they start and where they end up. Either may be NULL. */
struct window {
    const float *initial;
    float *final;
    ptrdiff_t stride;
    int32_t rows;
    int32_t columns;
};

static struct window shifted(struct window window, ptrdiff_t elements)
{
    window.initial = window.initial ? window.initial + elements : NULL;
    window.final = window.final ? window.final + elements : NULL;
    return window;
}

/* Copies a window's worth of rows, or clears them if `from` is NULL. */
static void copy_rows(const struct window *window, float *to, ptrdiff_t to_stride,
                      const float *from, ptrdiff_t from_stride)
{
    const size_t bytes = (size_t)window->columns * sizeof *to;
    for (int32_t i = 0; i < window->rows; i++) {
        if (from)
            memcpy(to + i * to_stride, from + i * from_stride, bytes);
        else
            memset(to + i * to_stride, 0, bytes);
    }
}

static bool rows_are_finite(const struct window *window, const float *rows, ptrdiff_t stride)
{
    const size_t columns = (size_t)window->columns;
    for (int32_t i = 0; i < window->rows; i++)
        if (dtype_find_non_finite(RECURD_F32, rows + i * stride, columns) < columns)
            return false;
    return true;
}

/*
 * Sweeps a chunk over one tile, and returns false if that leaves the final state non-finite. A
 * whole tile is read from the state and written to it directly, so a decode step makes no copy. One
 * that overhangs the state's edge goes through the packed form, padded with zeros.
 */
static bool advance_tile(const struct chunk_reader *reader, struct sweep_chunk *chunk,
                         struct window window, int32_t column, float *tiles)
{
    const int32_t width = reader->sweeper->tile_columns;
    const bool first =
        reader->next - chunk->count == reader->advance->cu_seqlens[reader->strip->sequence];
    const bool last = reader->next == reader->end;
    const bool whole = window.columns - column >= width;
    window = shifted(window, column);
    window.columns = whole ? width : window.columns - column;

    float *packed = tiles + (ptrdiff_t)column * window.rows;
    struct sweep_tile tile = {packed, width, packed, width, window.rows, column};
    if (first && whole && window.initial) {
        tile.from = window.initial;
        tile.from_stride = window.stride;
    } else if (first) {
        memset(packed, 0, (size_t)window.rows * (size_t)width * sizeof *packed);
        if (window.initial)
            copy_rows(&window, packed, width, window.initial, window.stride);
    }
    if (last && whole && window.final) {
        tile.to = window.final;
        tile.to_stride = window.stride;
    }
    const bool surely_finite = reader->sweeper->sweep(&tile, chunk);
    if (last && !whole && window.final)
        copy_rows(&window, window.final, window.stride, packed, width);
    return !last || surely_finite || rows_are_finite(&window, tile.to, tile.to_stride);
}

/* Leaves a copy of the state before the next token, if the advance asks for one there. */
static void show_state(const struct chunk_reader *reader, struct window window, const float *tiles)
{
    _Static_assert(ADVANCE_CHUNK_TOKENS % SWEEP_TOKENS == 0, "no sweep spans such a place");
    const struct advance *advance = reader->advance;
    const struct strip *strip = reader->strip;
    const int32_t done = reader->next - advance->cu_seqlens[strip->sequence];
    if (!advance->chunk_states || done % ADVANCE_CHUNK_TOKENS)
        return;
    const int64_t chunk = advance->first_chunks[strip->sequence] + done / ADVANCE_CHUNK_TOKENS;
    const int64_t head = chunk * advance->shape.value_heads + strip->head;
    float *to = advance->chunk_states + head * window.rows * window.stride + strip->column;
    if (done == 0) {
        copy_rows(&window, to, window.stride, window.initial, window.stride);
        return;
    }
    const int32_t width = reader->sweeper->tile_columns;
    for (int32_t column = 0; column < strip->columns; column += width) {
        window.columns = strip->columns - column < width ? strip->columns - column : width;
        copy_rows(&window, to + column, window.stride, tiles + (ptrdiff_t)column * window.rows,
                  width);
    }
}

/* Returns whether the final state is finite. */
static bool advance_window(struct chunk_reader *reader, const struct window *window,
                           struct recurrence_scratch *scratch)
{
    if (reader->next >= reader->end) {
        if (window->final && window->final != window->initial)
            copy_rows(window, window->final, window->stride, window->initial, window->stride);
        return !window->initial || rows_are_finite(window, window->initial, window->stride);
    }
    bool finite = true;
    while (reader->next < reader->end) {
        show_state(reader, *window, scratch->tiles);
        chunk_read(reader, &scratch->chunk);
        for (int32_t column = 0; column < window->columns; column += reader->sweeper->tile_columns)
            finite &= advance_tile(reader, &scratch->chunk, *window, column, scratch->tiles);
        chunk_write(reader, &scratch->chunk);
    }
    return finite;
}

void recurrence_run(const struct advance *advance, const struct strip *strip,
                    const struct sweeper *sweeper, struct recurrence_scratch *scratch)
{
    const struct advance_states *states = &advance->states;
    const struct op_shape *shape = &advance->shape;
    const int32_t *bounds = advance->cu_seqlens + strip->sequence;
    struct chunk_reader reader = {advance, strip, sweeper, .next = bounds[0], .end = bounds[1]};
    const int32_t slot = states->slots ? states->slots[strip->sequence] : strip->sequence;
    if (slot < 0 || slot >= states->slot_count ||
        (states->slot_offsets && states->slot_offsets[slot] < 0)) {
        chunk_clear_outputs(&reader);
        return;
    }
    const int64_t offset =
        states->slot_offsets ? states->slot_offsets[slot] : slot * states->slot_bytes;
    const struct window window =
        shifted((struct window){states->initial, states->final, shape->value_dim, shape->key_dim,
                                strip->columns},
                offset / (int64_t)sizeof(float) +
                    (int64_t)strip->head * shape->key_dim * shape->value_dim + strip->column);
    struct advance_progress *progress =
        states->progress ? (struct advance_progress *)((char *)states->progress + offset) : NULL;

    if (!advance_window(&reader, &window, scratch)) {
        if (progress)
            __atomic_store_n(&progress->non_finite, 1, __ATOMIC_RELAXED);
        if (advance->non_finite)
            __atomic_store_n(&advance->non_finite[strip->sequence], 1, __ATOMIC_RELAXED);
    }
    if (progress && strip->head == 0 && strip->column == 0)
        progress->position += bounds[1] - bounds[0];
}

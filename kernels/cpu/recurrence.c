#include "kernels/cpu/recurrence.h"

#include "kernels/cpu/rules.h"
#include "protocol/base/dtype.h"

#include <string.h>

/* Some columns of a head's state, where they start and where they end up. Either may be NULL. */
struct pane {
    const char *initial;
    char *final;
    recurd_dtype dtype;
    ptrdiff_t stride;
    int32_t rows;
    int32_t columns;
};

static ptrdiff_t bytes_of(const struct pane *pane, ptrdiff_t elements)
{
    return elements * (ptrdiff_t)dtype_bytes(pane->dtype);
}

static struct pane shifted(struct pane pane, ptrdiff_t bytes)
{
    pane.initial = pane.initial ? pane.initial + bytes : NULL;
    pane.final = pane.final ? pane.final + bytes : NULL;
    return pane;
}

static void load_rows(const struct pane *pane, float *to, ptrdiff_t stride)
{
    for (int32_t i = 0; i < pane->rows; i++) {
        if (pane->initial)
            dtype_to_f32(pane->dtype, pane->initial + bytes_of(pane, i * pane->stride),
                         to + i * stride, (size_t)pane->columns);
        else
            memset(to + i * stride, 0, (size_t)pane->columns * sizeof *to);
    }
}

static void store_rows(const struct pane *pane, const float *from, ptrdiff_t stride)
{
    for (int32_t i = 0; i < pane->rows; i++)
        dtype_from_f32(pane->dtype, from + i * stride,
                       pane->final + bytes_of(pane, i * pane->stride), (size_t)pane->columns);
}

static bool rows_are_finite(const struct pane *pane, recurd_dtype dtype, const void *rows,
                            ptrdiff_t stride)
{
    const size_t columns = (size_t)pane->columns;
    for (int32_t i = 0; i < pane->rows; i++) {
        const char *row = (const char *)rows + i * stride * (ptrdiff_t)dtype_bytes(dtype);
        if (dtype_find_non_finite(dtype, row, columns) < columns)
            return false;
    }
    return true;
}

/*
 * Sweeps a chunk over one tile, and returns false if that leaves the final state non-finite. A
 * whole fp32 tile is read from the state and written to it directly, so a decode step makes no
 * copy. Any other goes through the packed form, padded with zeros.
 */
static bool advance_tile(const struct sweeper *sweeper, struct recurrence_scratch *scratch,
                         struct pane pane, int32_t column, bool first)
{
    const int32_t width = sweeper->tile_columns;
    const bool last = scratch->reader.next == scratch->reader.end;
    const bool whole = pane.columns - column >= width;
    const bool direct = whole && pane.dtype == RECURD_F32;
    pane = shifted(pane, bytes_of(&pane, column));
    pane.columns = whole ? width : pane.columns - column;

    float *packed = scratch->tiles + (ptrdiff_t)column * pane.rows;
    struct sweep_tile tile = {packed, width, packed, width, pane.rows, column};
    if (first && direct && pane.initial) {
        tile.from = (const float *)pane.initial;
        tile.from_stride = pane.stride;
    } else if (first) {
        if (!whole)
            memset(packed, 0, (size_t)pane.rows * (size_t)width * sizeof *packed);
        load_rows(&pane, packed, width);
    }
    if (last && direct && pane.final) {
        tile.to = (float *)pane.final;
        tile.to_stride = pane.stride;
    }
    const bool surely_finite = sweeper->sweep(&tile, &scratch->chunk.sweep);
    if (last && !direct && pane.final) {
        store_rows(&pane, packed, width);
        return rows_are_finite(&pane, pane.dtype, pane.final, pane.stride);
    }
    return !last || surely_finite || rows_are_finite(&pane, RECURD_F32, tile.to, tile.to_stride);
}

/* Leaves a copy of the state before the next token, if the advance asks for one there. */
static void show_state(const struct recurrence_scratch *scratch, struct pane pane, int32_t width)
{
    _Static_assert(ADVANCE_CHUNK_TOKENS % SWEEP_STEPS == 0, "no sweep spans such a place");
    const struct advance *advance = scratch->reader.advance;
    const struct strip *strip = &scratch->reader.strip;
    const int32_t done = scratch->reader.next - scratch->reader.first;
    if (!advance->chunk_states || done % ADVANCE_CHUNK_TOKENS)
        return;
    const int64_t chunk = advance->first_chunks[strip->sequence] + done / ADVANCE_CHUNK_TOKENS;
    const int64_t head = chunk * advance->shape.value_heads + strip->head;
    float *to = advance->chunk_states + head * pane.rows * pane.stride + strip->column;
    if (done == 0) {
        load_rows(&pane, to, pane.stride);
        return;
    }
    pane.dtype = RECURD_F32;
    for (int32_t column = 0; column < strip->columns; column += width) {
        pane.final = (char *)(to + column);
        pane.columns = strip->columns - column < width ? strip->columns - column : width;
        store_rows(&pane, scratch->tiles + (ptrdiff_t)column * pane.rows, width);
    }
}

/* Returns whether the final state is finite. */
static bool advance_pane(const struct sweeper *sweeper, const struct pane *pane,
                         struct recurrence_scratch *scratch)
{
    struct reader *reader = &scratch->reader;
    if (reader->next >= reader->end) {
        if (pane->final && pane->final != pane->initial) {
            load_rows(pane, scratch->tiles, pane->columns);
            store_rows(pane, scratch->tiles, pane->columns);
        }
        return !pane->initial || rows_are_finite(pane, pane->dtype, pane->initial, pane->stride);
    }
    bool finite = true;
    while (reader->next < reader->end) {
        const bool first = reader->next == reader->first;
        show_state(scratch, *pane, sweeper->tile_columns);
        rules_prepare(reader, &scratch->chunk);
        for (int32_t column = 0; column < pane->columns; column += sweeper->tile_columns)
            finite &= advance_tile(sweeper, scratch, *pane, column, first);
        rules_store_outputs(reader, &scratch->chunk);
    }
    return finite;
}

void recurrence_run(const struct advance *advance, const struct strip *strip,
                    const struct sweeper *sweeper, struct recurrence_scratch *scratch)
{
    const struct advance_states *states = &advance->states;
    const struct op_shape *shape = &advance->shape;
    const struct reader *reader = &scratch->reader;
    const int64_t offset = reader_slot_offset(advance, strip->sequence);
    reader_open(&scratch->reader, advance, strip, sweeper->elementwise);
    if (offset < 0) {
        rules_clear_outputs(reader);
        return;
    }
    struct pane pane = {states->initial,  states->final,  shape->state_type,
                        shape->value_dim, shape->key_dim, strip->columns};
    pane = shifted(pane,
                   offset + bytes_of(&pane, strip->head * pane.rows * pane.stride + strip->column));
    struct advance_progress *progress =
        states->progress ? (struct advance_progress *)((char *)states->progress + offset) : NULL;

    if (!advance_pane(sweeper, &pane, scratch)) {
        if (progress)
            __atomic_store_n(&progress->non_finite, 1, __ATOMIC_RELAXED);
        if (advance->non_finite)
            __atomic_store_n(&advance->non_finite[strip->sequence], 1, __ATOMIC_RELAXED);
    }
    if (progress && strip->head == 0 && strip->column == 0)
        progress->position += reader->end - reader->first;
}

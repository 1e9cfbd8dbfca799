#include "kernels/cpu/recurrence.h"

#include "kernels/cpu/pane.h"
#include "kernels/cpu/ring.h"
#include "kernels/cpu/rules.h"

/* The strip's columns of the state at `state`, which may be NULL. */
static struct pane strip_pane(const struct reader *reader, recurd_dtype dtype, void *state)
{
    const struct advance *advance = reader->advance;
    const struct pane head =
        pane_of_head(&advance->shape, dtype, advance->states.v_first, state, reader->strip.head);
    return pane_narrow(head, reader->strip.column, reader->strip.columns);
}

static struct pane slot_pane(const struct reader *reader, const void *pool, int32_t slot)
{
    const struct advance *advance = reader->advance;
    return strip_pane(reader, advance->shape.state_type,
                      slot_part(&advance->states, pool, 0, slot));
}

static float *packed_tile(struct recurrence_scratch *scratch, int32_t column)
{
    return scratch->tiles + (ptrdiff_t)column * scratch->reader.advance->shape.key_dim;
}

static void load_tiles(struct recurrence_scratch *scratch, const struct pane *from, int32_t width)
{
    for (int32_t column = 0; column < from->columns; column += width) {
        const struct pane pane = pane_narrow(*from, column, width);
        pane_load(&pane, packed_tile(scratch, column), width);
    }
}

static void store_tiles(struct recurrence_scratch *scratch, const struct pane *to, int32_t width)
{
    for (int32_t column = 0; to->data && column < to->columns; column += width) {
        const struct pane pane = pane_narrow(*to, column, width);
        pane_store(&pane, packed_tile(scratch, column), width);
    }
}

/* Whether the sweep can use the pane where it lies, as a tile. */
static bool is_tile(const struct pane *pane, int32_t width)
{
    return pane->data && pane->dtype == RECURD_F32 && !pane->v_first && pane->columns == width;
}

/*
 * Sweeps a chunk over one tile, and returns false if that leaves the final state non-finite. The
 * first chunk reads `initial`, and the last writes `final`: directly where they have a tile's form,
 * so that a decode step makes no copy, and otherwise through the packed tile.
 */
static bool advance_tile(const struct sweeper *sweeper, struct recurrence_scratch *scratch,
                         struct pane initial, struct pane final, int32_t column, bool first)
{
    const int32_t width = sweeper->tile_columns;
    const bool last = scratch->reader.next == scratch->reader.member.end;
    initial = pane_narrow(initial, column, width);
    final = pane_narrow(final, column, width);

    float *packed = packed_tile(scratch, column);
    struct sweep_tile tile = {packed, width, packed, width, initial.keys, column};
    if (first && is_tile(&initial, width)) {
        tile.from = (const float *)initial.data;
        tile.from_stride = initial.stride;
    } else if (first) {
        pane_load(&initial, packed, width);
    }
    if (last && is_tile(&final, width)) {
        tile.to = (float *) final.data;
        tile.to_stride = final.stride;
    }
    const bool surely_finite = sweeper->sweep(&tile, &scratch->chunk.sweep);
    if (last && final.data && tile.to == packed) {
        pane_store(&final, packed, width);
        return (surely_finite && final.dtype == RECURD_F32) || pane_is_finite(&final);
    }
    const struct pane swept = {(char *)tile.to, RECURD_F32, false,
                               tile.to_stride,  final.keys, final.columns};
    return !last || surely_finite || pane_is_finite(&swept);
}

/* Leaves the copies that the advance asks for of the state before the next token. */
static void copy_between_chunks(struct recurrence_scratch *scratch, const struct pane *initial,
                                int32_t width)
{
    _Static_assert(ADVANCE_CHUNK_TOKENS % SWEEP_STEPS == 0, "no sweep spans such a place");
    const struct reader *reader = &scratch->reader;
    const struct advance *advance = reader->advance;
    const int32_t sequence = reader->strip.sequence;
    const int32_t done = reader->next - reader->member.first;
    if (advance->chunk_states && done % ADVANCE_CHUNK_TOKENS == 0) {
        const struct tensor state = op_state(&advance->shape);
        const size_t chunk = (size_t)advance->first_chunks[sequence] + done / ADVANCE_CHUNK_TOKENS;
        const struct pane to =
            strip_pane(reader, RECURD_F32, advance->chunk_states + chunk * tensor_elements(&state));
        if (done == 0)
            load_tiles(scratch, initial, width);
        store_tiles(scratch, &to, width);
    }
    if (advance->checkpoint_tokens && done == advance->checkpoint_tokens[sequence]) {
        const struct pane to = slot_pane(reader, advance->states.final,
                                         slot_of_checkpoint(advance, sequence, &reader->member));
        store_tiles(scratch, &to, width);
    }
}

/* Leaves the means to go on from the draft's token that has just been swept. */
static void keep_draft_token(struct recurrence_scratch *scratch, int32_t width)
{
    const struct reader *reader = &scratch->reader;
    const struct advance *advance = reader->advance;
    if (advance->speculation == ADVANCE_PENDING_IN_RING) {
        ring_record(reader, &scratch->chunk);
        return;
    }
    const int32_t token = reader->next - 1 - reader->member.first;
    const struct pane to = slot_pane(reader, advance->states.final,
                                     slot_of_token(advance, reader->strip.sequence, token));
    store_tiles(scratch, &to, width);
}

/* Returns whether the final state is finite. */
static bool advance_strip(const struct sweeper *sweeper, struct recurrence_scratch *scratch)
{
    struct reader *reader = &scratch->reader;
    const struct member *member = &reader->member;
    const struct advance_states *states = &reader->advance->states;
    const int32_t width = sweeper->tile_columns;
    const bool drafts = reader->advance->speculation != ADVANCE_CERTAIN;
    const struct pane initial = slot_pane(reader, states->initial, member->start);
    const struct pane final = slot_pane(reader, drafts ? NULL : states->final, member->slot);
    if (member->first >= member->end) {
        if (final.data != initial.data) {
            load_tiles(scratch, &initial, width);
            store_tiles(scratch, &final, width);
        }
        return pane_is_finite(&initial);
    }
    bool finite = true;
    while (reader->next < member->end) {
        const bool first = reader->next == member->first;
        copy_between_chunks(scratch, &initial, width);
        rules_prepare(reader, drafts ? reader->next + 1 : member->end, &scratch->chunk);
        for (int32_t column = 0; column < initial.columns; column += width)
            finite &= advance_tile(sweeper, scratch, initial, final, column, first);
        if (drafts)
            keep_draft_token(scratch, width);
        rules_store_outputs(reader, &scratch->chunk);
    }
    return finite;
}

void recurrence_run(const struct advance *advance, const struct strip *strip,
                    const struct sweeper *sweeper, struct recurrence_scratch *scratch)
{
    const struct member *member = &scratch->reader.member;
    reader_open(&scratch->reader, advance, strip, sweeper->elementwise);
    if (member->slot < 0) {
        rules_clear_outputs(&scratch->reader);
        return;
    }
    struct advance_progress *progress = (struct advance_progress *)slot_part(
        &advance->states, advance->states.progress, 0, member->slot);
    if (!advance_strip(sweeper, scratch)) {
        if (progress)
            __atomic_store_n(&progress->non_finite, 1, __ATOMIC_RELAXED);
        if (advance->non_finite)
            __atomic_store_n(&advance->non_finite[strip->sequence], 1, __ATOMIC_RELAXED);
    }
    if (progress && strip->head == 0 && strip->column == 0)
        progress->position += member->end - member->first;
}

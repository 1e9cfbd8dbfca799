/*
 * Moves a checkpoint's slot and pages between a caller's memory and the tiers. An operation starts
 * a child for each piece, many at a time, so that copies and reads of the disk run side by side.
 * It ends once all of its children have, with the first failure among them.
 *
 * What is read from the disk comes up into memory on its way, if that need not wait for room.
 */
#include "cache/engine/copy.h"
#include "cache/engine/residency.h"
#include "cache/objects/ledger.h"
#include "protocol/base/size.h"

#include <stdlib.h>

enum {
    MOST_PIECES = 32 /* of one part at once; enough that a later part's seldom come between them */
};

/* What is left of a part. The pages go from the last to the first, as they refer to each other. */
struct parts {
    struct cache_part left;
    char *end;     /* of the bytes that are left */
    size_t offset; /* in the snapshot that is being read */
    struct children pieces;
};

struct piece {
    char *data;
    size_t offset;
    size_t bytes;
    size_t index; /* in an offer */
};

recurd_status cache_measure_part(const struct model *model, const struct paging *paging,
                                 size_t tokens, const struct cache_part *part, size_t *bytes,
                                 struct error *error)
{
    const size_t pages = paging_count(paging, tokens);
    if (tokens == 0)
        return error_set(error, RECURD_INVALID, "a checkpoint at position 0 has no parts");
    if (part->first > pages || part->count > pages - part->first)
        return error_set(error, RECURD_INVALID,
                         "%zu pages from page %zu on were asked for, but the checkpoint has %zu",
                         part->count, part->first, pages);
    *bytes = (part->state ? model->slot_bytes : 0) +
             paging_bytes(paging, tokens, part->first, part->count);
    return RECURD_OK;
}

static void start_piece(struct cache_op *parent, const struct cache_op_plan *plan,
                        struct snapshot *snapshot, struct piece piece)
{
    struct parts *self = parent->state;
    const struct cache_args args = {children_note, &self->pieces, .hold = parent->hold};
    struct cache_op *op = cache_op_start(parent->cache, plan, NULL, &args, &self->pieces.failure);
    if (!op)
        return;
    *(struct piece *)op->state = piece;
    op->model = model_retain(snapshot->model);
    cache_op_set_snapshot(op, snapshot);
    self->pieces.under_way++;
}

static bool has_more(const struct parts *self)
{
    return (self->left.state || self->left.count > 0) && self->pieces.failure.status == RECURD_OK;
}

static recurd_status run_pieces(struct cache_op *op, void (*start_next)(struct cache_op *op))
{
    struct parts *self = op->state;
    while (has_more(self) && self->pieces.under_way < MOST_PIECES)
        start_next(op);
    return children_await(op, &self->pieces);
}

static struct cache_op *start_parts(struct cache *cache, const struct cache_op_plan *plan,
                                    const struct cache_part *part, size_t bytes,
                                    const struct cache_args *args, struct error *error)
{
    struct cache_op *op = cache_op_start(cache, plan, NULL, args, error);
    if (op)
        *(struct parts *)op->state = (struct parts){*part, part->data + bytes};
    return op;
}

/* Getting */

/* A damaged file does not fail an I/O request, since the snapshot may have another. */
static void note_fetched(struct cache_op *op)
{
    op->fetched = op->error.status == RECURD_OK;
    if (op->fetched)
        op->cache->counters.fetched_bytes += (int64_t)((const struct piece *)op->state)->bytes;
}

static recurd_status read_piece(struct cache_op *op)
{
    const struct piece *piece = op->state;
    struct snapshot *snapshot = op->snapshot;
    const bool on_disk = snapshot_tier(snapshot, TIER_DEVICE) == TIER_DISK;
    struct place place;
    if (op->fetched)
        return RECURD_OK;
    if (snapshot_is_lost(snapshot))
        return error_set(&op->error, RECURD_DAMAGED,
                         "a file of the checkpoint was damaged, and is set aside");
    if (on_disk && snapshot->busy) /* another operation may be bringing it up */
        return CACHE_WAIT;
    if (on_disk && !op->planned && snapshot_inline_bytes(snapshot) == 0 &&
        evict_and_take_at_once(op, snapshot, &place)) {
        op->planned = true;
        return copy_then_repeat(copy_to_place(op, snapshot, place));
    }
    return copy_then_repeat(
        copy_fetch(op, (struct io_request){.is_part = true,
                                           .on_complete = note_fetched,
                                           .source = snapshot,
                                           .offset = piece->offset,
                                           .spans = {{piece->data, NULL, piece->bytes}}}));
}

/* Goes on from the snapshot that has been read to the next one that is wanted. */
static void step_down(struct cache_op *op)
{
    struct parts *self = op->state;
    const struct snapshot *done = op->snapshot;
    size_t steps = 1;
    if (done->page) {
        self->end -= done->bytes;
        self->left.count--;
    } else {
        steps += paging_count(&done->paging, (size_t)done->positions[0]) - self->left.first -
                 self->left.count;
        self->left.state = false;
    }
    struct snapshot *next = op->snapshot;
    for (; self->left.count > 0 && steps > 0; steps--)
        next = next->below;
    cache_op_set_snapshot(op, next);
    self->offset = 0;
}

/* A file is checked as a whole, so only what is in memory is cut into pieces. */
static void start_next_read(struct cache_op *op)
{
    static cache_op_step_fn *const steps[] = {read_piece, NULL};
    static const struct cache_op_plan plan = {steps, .state_bytes = sizeof(struct piece)};
    struct parts *self = op->state;
    struct snapshot *snapshot = op->snapshot;
    const size_t whole = snapshot_bare_bytes(snapshot);
    char *start = snapshot->page ? self->end - whole : self->left.data;
    size_t bytes = whole - self->offset;
    if (snapshot_tier(snapshot, TIER_DEVICE) < TIER_DISK)
        bytes = size_min(bytes, op->cache->config.part_bytes);
    start_piece(op, &plan, snapshot, (struct piece){start + self->offset, self->offset, bytes});
    self->offset += bytes;
    if (self->offset == whole)
        step_down(op);
}

static recurd_status get_pieces(struct cache_op *op)
{
    return run_pieces(op, start_next_read);
}

recurd_status cache_get_part(struct cache *cache, struct snapshot *state,
                             const struct cache_part *part, const struct cache_args *args,
                             struct error *error)
{
    static cache_op_step_fn *const steps[] = {get_pieces, NULL};
    static const struct cache_op_plan plan = {steps, .state_bytes = sizeof(struct parts)};
    size_t bytes = 0;
    if (cache_measure_part(state->model, &state->paging, (size_t)state->positions[0], part, &bytes,
                           error))
        return error->status;
    struct cache_op *op = start_parts(cache, &plan, part, bytes, args, error);
    if (!op)
        return error->status;
    cache->counters.prefix_hits += part->state;
    cache->counters.prefix_tokens += part->state ? state->positions[0] : 0;
    cache_op_set_snapshot(op, state);
    if (!part->state)
        step_down(op);
    return RECURD_OK;
}

/* Putting */

/* Of the caller's slot, only the layers' states, windows and spare bytes count. */
static recurd_status copy_slot(struct io_request *request, struct error *error)
{
    const struct model *model = request->target->model;
    char *to = request->spans[0].to;
    const char *from = request->spans[0].from;
    size_t filled = request->spans[1].bytes;
    if (io_request_queue_copy(request, request->spans[1], error))
        return error->status;
    for (int32_t i = 0; i < model->layer_count; i++) {
        const size_t start = model->layers[i].state_offset;
        const size_t bytes = op_layout(&model->layers[i].shape).arrivals.offset;
        if (io_request_queue_copy(request, (struct span){to + filled, NULL, start - filled},
                                  error) ||
            io_request_queue_copy(request, (struct span){to + start, from + start, bytes}, error))
            return error->status;
        filled = start + bytes;
    }
    return io_request_queue_copy(
        request, (struct span){to + filled, NULL, model->slot_bytes - filled}, error);
}

/* A page's room was promised with the offer. */
static recurd_status prepare_slot(struct cache_op *op)
{
    const struct snapshot *state = op->snapshot;
    const struct room wanted = snapshot_room(op->cache, state);
    if (wanted.disk_bytes > 0)
        return ledger_refuse(op->cache, state->bytes, &op->error);
    op->progress = calloc((size_t)op->model->layer_count, sizeof *op->progress);
    if (!op->progress)
        return error_set(&op->error, RECURD_NO_MEMORY, "no memory for the positions");
    for (int32_t layer = 0; layer < op->model->layer_count; layer++)
        op->progress[layer].position = state->positions[layer];
    return cache_op_claim(op, wanted, (struct room){0});
}

/* It takes the memory's thread, whose stream spreads so large a copy over a CPU's cores. */
static recurd_status write_slot(struct cache_op *op)
{
    const struct piece *piece = op->state;
    struct io_request request = {.work = copy_slot, .has_place = true, .target = op->snapshot};
    const recurd_status status = residency_take_memory(op, op->snapshot, &request.place);
    if (status)
        return status;
    char *to = place_address(op->cache, request.place);
    request.spans[0] = (struct span){to, piece->data, piece->bytes};
    request.spans[1] =
        (struct span){to, op->progress, (size_t)op->model->layer_count * sizeof *op->progress};
    return copy_spans(op, request);
}

static recurd_status write_page(struct cache_op *op)
{
    return residency_fill_page(op, op->snapshot, ((const struct piece *)op->state)->data, true);
}

static recurd_status add_piece(struct cache_op *op)
{
    const struct piece *piece = op->state;
    op->cache->counters.put_bytes += (int64_t)piece->bytes;
    hold_add(op->cache, op->hold, piece->index, op->snapshot);
    return RECURD_OK;
}

static void start_next_write(struct cache_op *op)
{
    static cache_op_step_fn *const slot_steps[] = {prepare_slot, write_slot, add_piece, NULL};
    static cache_op_step_fn *const page_steps[] = {write_page, add_piece, NULL};
    static const struct cache_op_plan slot_plan = {slot_steps, .state_bytes = sizeof(struct piece)};
    static const struct cache_op_plan page_plan = {page_steps, .state_bytes = sizeof(struct piece)};
    struct parts *self = op->state;
    struct hold *hold = op->hold;
    struct piece piece = {self->left.data, 0, hold->model->slot_bytes, hold->page_count};
    if (self->left.state) {
        self->left.state = false;
    } else {
        piece.index = self->left.first + --self->left.count;
        piece.bytes = paging_bytes(&hold->paging, hold->tokens->count, piece.index, 1);
        piece.data = self->end -= piece.bytes;
    }
    if (hold_has(op->cache, hold, piece.index))
        return;
    struct snapshot *snapshot =
        hold_create_part(op->cache, hold, piece.index, &self->pieces.failure);
    if (snapshot)
        start_piece(op, snapshot->page ? &page_plan : &slot_plan, snapshot, piece);
    snapshot_release(op->cache, snapshot);
}

static recurd_status put_pieces(struct cache_op *op)
{
    return run_pieces(op, start_next_write);
}

recurd_status cache_put_part(struct cache *cache, const struct cache_part *part,
                             const struct cache_args *args, struct error *error)
{
    static cache_op_step_fn *const steps[] = {put_pieces, NULL};
    static const struct cache_op_plan plan = {steps, .state_bytes = sizeof(struct parts)};
    const struct hold *hold = args->hold;
    size_t bytes = 0;
    if (cache_measure_part(hold->model, &hold->paging, hold->tokens->count, part, &bytes, error))
        return error->status;
    return cache_op_started(start_parts(cache, &plan, part, bytes, args, error), error);
}

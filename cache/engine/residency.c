#include "cache/engine/residency.h"

#include "cache/engine/copy.h"
#include "cache/objects/history.h"
#include "cache/objects/ledger.h"

#include <inttypes.h>

enum {
    MOST_RAISED_BYTES = 16 << 20 /* of attachments; larger ones stay on the disk until asked for */
};

recurd_status residency_raise(struct cache_op *op, struct snapshot *snapshot, enum effort effort)
{
    if (snapshot_tier(snapshot, TIER_DEVICE) != TIER_DISK)
        return RECURD_OK;
    if (snapshot_inline_bytes(snapshot) > MOST_RAISED_BYTES)
        return error_set(&op->error, RECURD_FULL, "its attachments stay on the disk");
    if (snapshot->busy)
        return CACHE_WAIT;
    struct place place;
    const recurd_status status = evict_and_take_memory(op, snapshot, snapshot, effort, &place);
    return status ? status : copy_then_repeat(copy_to_place(op, snapshot, place));
}

/* Whoever asks is about to use the snapshot, so it is read into memory if that evicts nothing. */
recurd_status residency_verify(struct cache_op *op, struct snapshot *snapshot)
{
    if (!snapshot->unverified || snapshot_is_lost(snapshot))
        return RECURD_OK;
    const recurd_status status = residency_raise(op, snapshot, EFFORT_MOVE);
    if (status != RECURD_FULL)
        return status;
    return copy_then_repeat(copy_fetch(op, (struct io_request){.source = snapshot}));
}

static recurd_status assemble_in(struct cache_op *op, struct io_request request)
{
    request.has_place = true;
    request.spans[0].to = place_address(op->cache, request.place);
    request.spans[1].to = (char *)request.spans[0].to + request.spans[0].bytes;
    return copy_then_repeat(request.source ? copy_fetch(op, request) : copy_spans(op, request));
}

/* Attachments can be far larger than a state, so the disk takes them unless memory is free. */
recurd_status residency_assemble(struct cache_op *op, struct checkpoint *checkpoint,
                                 struct io_request request)
{
    struct cache *cache = op->cache;
    struct snapshot *snapshot = request.target = checkpoint->snapshot;
    const size_t file_bytes = snapshot_file_bytes(snapshot);
    if (!snapshot_is_lost(snapshot))
        return RECURD_OK;
    if (request.source && snapshot_is_lost(request.source))
        return error_set(&op->error, RECURD_DAMAGED, "the checkpoint's file was damaged");
    if (snapshot_inline_bytes(snapshot) > 0 && cache->config.has_state_dir) {
        if (evict_take_free(cache, snapshot, &request.place))
            return assemble_in(op, request);
        const bool only_disk = snapshot_room(cache, snapshot).disk_bytes > 0;
        if (op->reserved_disk_bytes > 0 ||
            evict_reserve_disk(op, file_bytes, ledger_disk_limit(cache), request.source,
                               only_disk ? EFFORT_PROMISED : EFFORT_EVICT)) {
            const recurd_status status = evict_await_disk(op);
            request.described = checkpoint;
            return status ? status
                          : copy_then_repeat(copy_to_file(op, request, op->sequence, false));
        }
        if (only_disk)
            return ledger_refuse_file(cache, file_bytes, &op->error);
    }
    const recurd_status status =
        evict_and_take_memory(op, snapshot, request.source, EFFORT_PROMISED, &request.place);
    return status ? status : assemble_in(op, request);
}

recurd_status residency_take_memory(struct cache_op *op, const struct snapshot *snapshot,
                                    struct place *place)
{
    const recurd_status status = evict_and_take_idlest(op, snapshot, place);
    return status == RECURD_FULL
               ? evict_and_take(op, TIER_HOST, snapshot->bytes, NULL, EFFORT_PROMISED, place)
               : status;
}

recurd_status residency_fill_page(struct cache_op *op, struct snapshot *page, const void *data,
                                  bool likely_read)
{
    struct cache *cache = op->cache;
    const size_t file_bytes = snapshot_file_bytes(page);
    const bool only_disk = snapshot_room(cache, page).disk_bytes > 0;
    struct io_request request = {.is_part = true, .has_place = true, .target = page};
    if (!snapshot_is_lost(page))
        return RECURD_OK;
    recurd_status status = evict_take_free(cache, page, &request.place) ? RECURD_OK : RECURD_FULL;
    if (status && likely_read && op->reserved_disk_bytes == 0)
        status = evict_and_take_idlest(op, page, &request.place);
    if (status == RECURD_FULL &&
        (op->reserved_disk_bytes > 0 ||
         evict_reserve_disk(op, file_bytes, ledger_disk_limit(cache), op->snapshot,
                            only_disk ? EFFORT_PROMISED : EFFORT_EVICT))) {
        status = evict_await_disk(op);
        return status ? status : copy_then_repeat(copy_page_to_file(op, page, data));
    }
    if (status == RECURD_FULL)
        status = only_disk ? ledger_refuse_file(cache, file_bytes, &op->error)
                           : residency_take_memory(op, page, &request.place);
    if (status)
        return status;
    request.spans[0] = (struct span){place_address(cache, request.place), data, page->bytes};
    return copy_then_repeat(copy_spans(op, request));
}

/* No caller has been told of a snapshot that was never read, so only others need a new epoch. */
static void fall_back(struct cache *cache, struct sequence *sequence)
{
    const bool known = !sequence->backing->unverified;
    struct checkpoint *checkpoint = checkpoint_latest_whole(sequence);
    history_abandon_after(cache, sequence, checkpoint);
    history_reset(cache, sequence, checkpoint);
    for (int32_t layer = 0; !checkpoint && layer < sequence->model->layer_count; layer++)
        sequence_set_fault(sequence, layer, RECURD_LOST);

    struct error cause;
    if (known && cache_draw_bits(&sequence->epoch, &cause))
        sequence->epoch++;
    if (checkpoint)
        error_set(&cause, RECURD_DAMAGED,
                  "the file of sequence \"%.128s\" was damaged, so it is back at position %" PRId64
                  "; open it again, and replay from there",
                  sequence->id, checkpoint->position);
    else
        error_set(
            &cause, RECURD_DAMAGED,
            "the only file of sequence \"%.128s\" was damaged, so it is lost; rewind it to 0, "
            "or delete it",
            sequence->id);
    cache_warn(cache, "%s", cause.message);
    if (known)
        sequence_halt(sequence, &cause);
}

recurd_status residency_settle(struct cache_op *op)
{
    struct sequence *sequence = op->sequence;
    while (sequence->backing) {
        const recurd_status status = residency_verify(op, sequence->backing);
        if (status || !snapshot_is_lost(sequence->backing))
            return status;
        fall_back(op->cache, sequence);
    }
    return RECURD_OK;
}

/* Whether only this sequence would ever copy the backing snapshot from the device. */
static bool may_take_over(const struct sequence *sequence)
{
    const struct snapshot *backing = sequence->backing;
    const struct checkpoint *clean_checkpoint = sequence->clean_checkpoint;
    if (!backing || !backing->in_memory[TIER_DEVICE] || backing->busy ||
        snapshot_inline_bytes(backing) > 0)
        return false;
    return backing->references == 1 || (backing->references == 2 && clean_checkpoint &&
                                        !checkpoint_is_indexed(clean_checkpoint) &&
                                        snapshot_tier(backing, TIER_HOST) != TIER_NONE);
}

/* For lack of other room, evicts the checkpoints that share the snapshot, unless one must stay. */
static bool evict_backing(struct cache *cache, const struct sequence *sequence)
{
    struct snapshot *backing = sequence->backing;
    if (!backing || backing->holds > 0 || backing->saves > 0 || backing->checkpoint_count == 0 ||
        !backing->in_memory[TIER_DEVICE] || snapshot_has_cargo(backing) ||
        backing->references != backing->checkpoint_count + 1)
        return false;
    cache->counters.evictions++;
    checkpoint_drop_all_of(cache, backing);
    return true;
}

static void complete_load(struct cache_op *op)
{
    op->sequence->loading = false;
    if (op->error.status == RECURD_OK)
        history_enter_slot(op->cache, op->sequence, op->request.place.slot);
}

static recurd_status load(struct cache_op *op, const struct snapshot *keep, enum effort effort)
{
    struct sequence *sequence = op->sequence;
    struct place place;
    const recurd_status status =
        evict_and_take(op, TIER_DEVICE, model_device_bytes(sequence->model), keep, effort, &place);
    if (status)
        return status;
    sequence->loading = true;
    const struct span slot = {place_address(op->cache, place), NULL, sequence->model->slot_bytes};
    return copy_then_repeat(copy_fetch(op, (struct io_request){.on_complete = complete_load,
                                                               .source = sequence->backing,
                                                               .has_place = true,
                                                               .place = place,
                                                               .spans = {slot}}));
}

recurd_status residency_load(struct cache_op *op)
{
    struct cache *cache = op->cache;
    struct sequence *sequence = op->sequence;
    while (!sequence->resident) {
        if (sequence->loading || (sequence->attendant && sequence->attendant != op))
            return CACHE_WAIT;
        if (sequence->backing && snapshot_is_lost(sequence->backing))
            fall_back(cache, sequence);
        if (sequence_check_halt(sequence, &op->error))
            return op->error.status;
        if (may_take_over(sequence)) {
            history_enter_slot(cache, sequence,
                               snapshot_take_copy(cache, sequence->backing, TIER_DEVICE).slot);
            break;
        }
        recurd_status status = load(op, sequence->backing, EFFORT_EVICT);
        if (status == RECURD_FULL)
            status = load(op, NULL, EFFORT_EVICT);
        if (status != RECURD_FULL)
            return status;
        if (!evict_backing(cache, sequence))
            return load(op, NULL, EFFORT_PROMISED);
    }
    return RECURD_OK;
}

static recurd_status bring_if_wanted(struct cache_op *op)
{
    const struct sequence *sequence = op->sequence;
    const bool wanted = sequence->tickets_out > 0 || (sequence->pinned && !sequence->deleted);
    return wanted ? residency_load(op) : RECURD_OK;
}

static void end_page_in(struct cache_op *op)
{
    op->sequence->paging_in = false;
    if (op->error.status)
        sequence_halt(op->sequence, &op->error);
}

void residency_page_in(struct cache *cache, struct sequence *sequence)
{
    static cache_op_step_fn *const steps[] = {bring_if_wanted, NULL};
    static const struct cache_op_plan plan = {steps, end_page_in};
    struct error error;
    if (sequence->resident || sequence->paging_in)
        return;
    sequence->paging_in = cache_op_start(cache, &plan, sequence, NULL, &error) != NULL;
    if (!sequence->paging_in)
        sequence_halt(sequence, &error);
}

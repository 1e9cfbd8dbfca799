#include "cache/engine/residency.h"

#include "cache/engine/evict.h"
#include "cache/engine/maintenance.h"
#include "cache/ops/scheduled_checkpoint.h"

#include <inttypes.h>

static void leave_slot(struct cache *cache, struct sequence *sequence)
{
    TAILQ_REMOVE(&cache->residents, sequence, resident_link);
    sequence->resident = false;
}

static void set_backing(struct cache *cache, struct sequence *sequence, struct snapshot *snapshot)
{
    if (snapshot)
        snapshot_retain(cache, snapshot);
    if (sequence->backing)
        sequence->backing->spilled = NULL;
    snapshot_release(cache, sequence->backing);
    sequence->backing = snapshot;
}

static void rest_on(struct cache *cache, struct sequence *sequence, struct snapshot *snapshot)
{
    if (sequence->resident) {
        leave_slot(cache, sequence);
        pool_release(&cache->pool, &sequence->slot);
    }
    set_backing(cache, sequence, snapshot);
}

/* What it leaves behind is kept for a rewind at most, so that should make way before sequences do.
 */
static void enter_slot(struct cache *cache, struct sequence *sequence, struct slot slot)
{
    const struct checkpoint *clean_checkpoint = sequence->clean_checkpoint;
    if (sequence->backing && clean_checkpoint && !clean_checkpoint->indexed &&
        !clean_checkpoint->inherited && sequence->backing->checkpoint_count == 1)
        snapshot_mark_cold(cache, sequence->backing);
    else if (sequence->backing)
        snapshot_touch(cache, sequence->backing);
    set_backing(cache, sequence, NULL);
    sequence->slot = slot;
    sequence->resident = true;
    TAILQ_INSERT_TAIL(&cache->residents, sequence, resident_link);
    cache_touch(cache, sequence);
}

bool residency_may_seal(const struct sequence *sequence)
{
    const struct cache_op *attendant = sequence->attendant;
    return !sequence->fixed && sequence->owing_layers == 0 &&
           (sequence->tickets_out == 0 || (attendant && !attendant->moving));
}

recurd_status residency_seal(struct cache *cache, struct sequence *sequence, struct error *error)
{
    if (sequence->backing)
        return RECURD_OK;
    if (sequence->clean_checkpoint) {
        rest_on(cache, sequence, sequence->clean_checkpoint->snapshot);
        return RECURD_OK;
    }
    struct snapshot *snapshot = snapshot_create(cache, sequence->model, NULL, error);
    if (!snapshot)
        return error->status;
    for (int32_t layer = 0; layer < sequence->model->layer_count; layer++)
        snapshot->positions[layer] = sequence->layers[layer].position;
    snapshot->used = sequence->used;
    snapshot->spilled = sequence;
    snapshot->blank = !sequence->resident;
    sequence->backing = snapshot;
    if (sequence->resident) {
        leave_slot(cache, sequence);
        snapshot_add_copy(cache, snapshot, (struct place){TIER_DEVICE, sequence->slot});
    }
    return RECURD_OK;
}

void residency_abandon_after(struct cache *cache, struct sequence *sequence,
                             const struct checkpoint *last)
{
    scheduled_checkpoint_abandon_all(cache, sequence);
    checkpoint_disown_after(cache, sequence, last);
    cache->state_dir.pending_deletes |= sequence->stored;
}

void residency_reset(struct cache *cache, struct sequence *sequence, struct checkpoint *checkpoint)
{
    struct snapshot *snapshot = checkpoint ? checkpoint->snapshot : NULL;
    rest_on(cache, sequence, snapshot);
    sequence_drop_drafts(cache, sequence);
    for (int32_t layer = 0; layer < sequence->model->layer_count; layer++) {
        struct sequence_layer *track = &sequence->layers[layer];
        track->position = track->promised.position = snapshot ? snapshot->positions[layer] : 0;
        sequence_set_fault(sequence, layer, RECURD_OK);
        if (checkpoint && checkpoint->drafts) {
            sequence_set_draft(cache, sequence, layer, checkpoint->drafts[layer]);
            checkpoint->drafts[layer] = (struct state_draft){0};
        }
    }
    sequence->clean_checkpoint = checkpoint;
    if (snapshot)
        snapshot_touch(cache, snapshot);
    maintenance_note_reset(cache, sequence);
}

/* Nobody has been told of a backing snapshot that was never read, so only one that was needs a new
 * epoch. */
static void fall_back(struct cache *cache, struct sequence *sequence)
{
    const bool known = !sequence->backing->unverified;
    struct checkpoint *checkpoint = checkpoint_before(sequence, INT64_MAX);
    residency_abandon_after(cache, sequence, checkpoint);
    residency_reset(cache, sequence, checkpoint);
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
        const recurd_status status = tier_verify(op, sequence->backing);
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
        backing->attachments.bytes > 0)
        return false;
    return backing->references == 1 ||
           (backing->references == 2 && clean_checkpoint && !clean_checkpoint->indexed &&
            snapshot_tier(backing, TIER_HOST) != TIER_NONE);
}

/* With no other room left, the checkpoints that share the backing snapshot give way, unless one is
 * held. */
static bool evict_backing(struct cache *cache, const struct sequence *sequence)
{
    struct snapshot *backing = sequence->backing;
    if (!backing || backing->holds > 0 || backing->saves > 0 || backing->checkpoint_count == 0 ||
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
        enter_slot(op->cache, op->sequence, op->request.place.slot);
}

static recurd_status load(struct cache_op *op)
{
    struct sequence *sequence = op->sequence;
    const size_t bytes = sequence->model->slot_bytes;
    const size_t room = model_device_bytes(sequence->model);
    struct place place;
    op->loads = true;
    recurd_status status = evict_and_take(op, TIER_DEVICE, room, sequence->backing, &place);
    if (status == RECURD_FULL && sequence->backing)
        status = evict_and_take(op, TIER_DEVICE, room, NULL, &place);
    if (status)
        return status;
    sequence->loading = true;
    io_request_fetch(
        op, (struct io_request){.on_complete = complete_load,
                                .source = sequence->backing,
                                .has_place = true,
                                .place = place,
                                .spans = {{place_address(op->cache, place), NULL, bytes}}});
    return CACHE_WAIT;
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
            enter_slot(cache, sequence,
                       snapshot_take_copy(cache, sequence->backing, TIER_DEVICE).slot);
            break;
        }
        const recurd_status status = load(op);
        if (status != RECURD_FULL || !evict_backing(cache, sequence))
            return status;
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

recurd_status residency_ready(struct cache *cache, struct sequence *sequence, int32_t layer,
                              struct error *error)
{
    if (!sequence->halt)
        residency_page_in(cache, sequence);
    if (sequence_check_halt(sequence, error))
        return error->status;
    return sequence->resident && !sequence->layers[layer].owes ? RECURD_OK : CACHE_WAIT;
}

static void note_write(struct cache *cache, struct sequence *sequence)
{
    sequence->clean_checkpoint = NULL;
    cache_touch(cache, sequence);
    maintenance_note_write(cache, sequence);
}

void residency_note_advance(struct cache *cache, struct sequence *sequence, int32_t layer,
                            int32_t tokens)
{
    sequence->layers[layer].position += tokens;
    note_write(cache, sequence);
    if (!TAILQ_EMPTY(&sequence->scheduled_checkpoints))
        scheduled_checkpoint_note_advance(cache, sequence, layer, tokens);
}

void residency_note_set(struct cache *cache, struct sequence *sequence)
{
    note_write(cache, sequence);
    scheduled_checkpoint_abandon_all(cache, sequence);
}

static recurd_status give_up_slot(struct cache_op *op)
{
    struct sequence *sequence = op->sequence;
    if (!sequence->resident || sequence->fixed)
        return RECURD_OK;
    return residency_seal(op->cache, sequence, &op->error);
}

static void end_yield(struct cache_op *op)
{
    op->cache->yielding = false;
}

bool residency_ask_to_yield(struct cache *cache)
{
    static cache_op_step_fn *const steps[] = {cache_op_await_turn, give_up_slot, NULL};
    static const struct cache_op_plan plan = {steps, end_yield, true};
    struct sequence *sequence = TAILQ_FIRST(&cache->residents);
    struct error error;
    while (sequence && sequence->fixed)
        sequence = TAILQ_NEXT(sequence, resident_link);
    if (sequence && !cache->yielding)
        cache->yielding = cache_op_start(cache, &plan, sequence, NULL, &error) != NULL;
    return sequence && cache->yielding;
}

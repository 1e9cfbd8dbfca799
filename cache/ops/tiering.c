/*
 * The operations that open, move and remove a sequence without changing its state. A move to a tier
 * that cannot take the state is refused with RECURD_FULL, and the state stays where it was.
 */
#include "cache/engine/copy.h"
#include "cache/engine/residency.h"
#include "cache/engine/sweep.h"
#include "cache/objects/history.h"
#include "cache/objects/ledger.h"

bool cache_needs_opening(const struct sequence *sequence)
{
    return sequence->backing &&
           (sequence->backing->unverified || snapshot_is_lost(sequence->backing));
}

/* Without lower tiers a new sequence must get a slot now. With them, it takes only a free one. */
static recurd_status take_free_slot(struct cache_op *op)
{
    struct cache *cache = op->cache;
    struct place place;
    if (!op->sequence->resident && (cache->host.bytes > 0 || cache->config.has_state_dir)) {
        if (cache->crowded ||
            !place_take(cache, TIER_DEVICE, model_device_bytes(op->sequence->model), &place))
            return RECURD_OK;
        place_release(cache, place);
    }
    return residency_load(op);
}

static void end_creation(struct cache_op *op)
{
    cache_op_delete_if_failed(op, op->sequence);
}

static void end_check(struct cache_op *op)
{
    if (op->error.status)
        sequence_halt(op->sequence, &op->error);
}

recurd_status cache_open(struct cache *cache, struct sequence *sequence, bool created,
                         const struct cache_args *args, struct error *error)
{
    static cache_op_step_fn *const creating[] = {cache_op_await_turn, take_free_slot, NULL};
    static cache_op_step_fn *const checking[] = {cache_op_await_turn, residency_settle, NULL};
    static const struct cache_op_plan plans[] = {{checking, end_check, true},
                                                 {creating, end_creation, true}};
    if (cache_op_start(cache, &plans[created], sequence, args, error))
        return RECURD_OK;
    if (created)
        cache_delete(cache, sequence);
    return error->status;
}

static recurd_status touch(struct cache_op *op)
{
    sequence_touch(op->cache, op->sequence);
    return RECURD_OK;
}

static cache_op_step_fn *const fetching_steps[] = {cache_op_await_turn, residency_load, touch,
                                                   NULL};

recurd_status cache_prefetch(struct cache *cache, struct sequence *sequence,
                             const struct cache_args *args, struct error *error)
{
    static const struct cache_op_plan plan = {fetching_steps, NULL, true};
    if (cache_check_reach(cache, sequence, error))
        return error->status;
    return cache_op_started(cache_op_start(cache, &plan, sequence, args, error), error);
}

static void set_pinned(struct cache *cache, struct sequence *sequence, bool pinned)
{
    sequence->pinned = pinned;
    history_note_fixed(cache, sequence);
}

static void end_pinning(struct cache_op *op)
{
    if (op->error.status)
        set_pinned(op->cache, op->sequence, false);
}

recurd_status cache_pin(struct cache *cache, struct sequence *sequence, bool pinned,
                        const struct cache_args *args, struct error *error)
{
    static cache_op_step_fn *const unpinning_steps[] = {touch, NULL};
    static const struct cache_op_plan plans[] = {{unpinning_steps},
                                                 {fetching_steps, end_pinning, true}};
    if ((pinned && cache_check_fixing(cache, sequence, error)) ||
        !cache_op_start(cache, &plans[pinned], sequence, args, error))
        return error->status;
    set_pinned(cache, sequence, pinned);
    return RECURD_OK;
}

static recurd_status copy_to_host(struct cache_op *op, struct snapshot *snapshot)
{
    struct place place;
    if (!op->planned && !evict_can_free_host(op, snapshot->bytes, snapshot))
        return ledger_refuse(op->cache, snapshot->bytes, &op->error);
    op->planned = true;
    const recurd_status status =
        evict_and_take(op, TIER_HOST, snapshot->bytes, snapshot, EFFORT_PROMISED, &place);
    return status ? status : copy_then_repeat(copy_to_place(op, snapshot, place));
}

static recurd_status copy_to_disk(struct cache_op *op, struct snapshot *snapshot)
{
    struct cache *cache = op->cache;
    const size_t bytes = snapshot_file_bytes(snapshot);
    ledger_measure_disk(cache);
    if (op->disk_refusals > 1 ||
        (op->reserved_disk_bytes == 0 &&
         !evict_reserve_disk(op, bytes, ledger_disk_limit(cache), snapshot, EFFORT_EVICT)))
        return ledger_refuse_file(cache, bytes, &op->error);
    const recurd_status status = evict_await_disk(op);
    if (status)
        return status;
    cache_op_release_room(op);
    return copy_then_repeat(copy_spill(op, snapshot));
}

static recurd_status move_down(struct cache_op *op, struct snapshot *snapshot)
{
    if (snapshot->busy)
        return CACHE_WAIT;
    if (!snapshot_is_in(snapshot, op->tier))
        return op->tier == TIER_HOST ? copy_to_host(op, snapshot) : copy_to_disk(op, snapshot);
    for (enum tier tier = TIER_DEVICE; tier < op->tier; tier++)
        if (snapshot->in_memory[tier])
            snapshot_drop_copy(op->cache, snapshot, tier);
    return RECURD_OK;
}

static recurd_status offload(struct cache_op *op)
{
    struct sequence *sequence = op->sequence;
    recurd_status status = residency_settle(op);
    if (status || cache_op_check_halt(op))
        return status ? status : op->error.status;
    if (sequence->resident && history_seal(op->cache, sequence, &op->error))
        return op->error.status;
    struct snapshot *snapshot = sequence->backing;
    if (!snapshot || snapshot->blank)
        return RECURD_OK;
    const struct checkpoint *clean = sequence->clean_checkpoint;
    const struct snapshot *paged = clean ? clean->snapshot : snapshot;
    FOR_EACH_PAGE (page, paged)
        if (status == RECURD_OK && snapshot_tier(page, TIER_DEVICE) < op->tier)
            status = move_down(op, page);
    return status ? status : move_down(op, snapshot);
}

recurd_status cache_offload(struct cache *cache, struct sequence *sequence, enum tier tier,
                            const struct cache_args *args, struct error *error)
{
    static cache_op_step_fn *const steps[] = {cache_op_await_turn, offload, NULL};
    static const struct cache_op_plan plan = {steps, NULL, true};
    if (sequence_check_unleased(sequence, error))
        return error->status;
    if (sequence->pinned)
        return error_set(error, RECURD_CONFLICT, "sequence \"%.128s\" is pinned; unpin it first",
                         sequence->id);
    if (tier == TIER_DISK && !cache->config.has_state_dir)
        return error_set(error, RECURD_STORAGE,
                         "there is no disk tier, since the daemon has no --state-dir");
    if (tier == TIER_HOST && cache->host.bytes == 0)
        return error_set(error, RECURD_FULL,
                         "there is no host tier, since the daemon has no --host-memory");
    struct cache_op *op = cache_op_start(cache, &plan, sequence, args, error);
    if (op)
        op->tier = tier;
    return cache_op_started(op, error);
}

static recurd_status clear(struct cache_op *op)
{
    history_abandon_after(op->cache, op->sequence, NULL);
    history_reset(op->cache, op->sequence, NULL);
    return RECURD_OK;
}

static void end_removal(struct cache_op *op)
{
    if (op->error.status)
        error_wrap(&op->error, "sequence \"%.128s\" is deleted, but may return after a crash",
                   op->sequence->id);
}

recurd_status cache_remove(struct cache *cache, struct sequence *sequence,
                           const struct cache_args *args, struct error *error)
{
    static cache_op_step_fn *const steps[] = {cache_op_await_turn,   cache_op_await_saves, clear,
                                              sweep_pending_deletes, sweep_names,          NULL};
    static const struct cache_op_plan plan = {steps, end_removal, true};
    if (sequence_check_unleased(sequence, error) ||
        !cache_op_start(cache, &plan, sequence, args, error))
        return error->status;
    cache_delete(cache, sequence);
    return RECURD_OK;
}

bool cache_remove_overtaken(struct cache *cache, const char *tenant, const char *id,
                            const struct cache_args *args, struct error *error)
{
    static cache_op_step_fn *const steps[] = {sweep_pending_deletes, NULL};
    static const struct cache_op_plan plan = {steps};
    return state_dir_erase_overtaken(&cache->state_dir, &(struct cache_filter){tenant}, id) &&
           (!args || cache_op_start(cache, &plan, NULL, args, error));
}

#include "cache/engine/evict.h"

#include "cache/engine/copy.h"
#include "cache/objects/history.h"
#include "cache/objects/ledger.h"
#include "protocol/base/size.h"

#include <stdlib.h>

/* Each function down to last_resort() takes one step, or returns RECURD_FULL. */

static bool drop_if_redundant(struct cache *cache, struct snapshot *snapshot, enum tier tier)
{
    const bool redundant = snapshot_tier(snapshot, tier + 1) != TIER_NONE;
    if (redundant)
        snapshot_drop_copy(cache, snapshot, tier);
    return redundant;
}

static recurd_status relieve_host(const struct search *search)
{
    struct snapshot *snapshot = victim_pick(search, SNAPSHOTS_ON_HOST, victim_may_move, 1);
    if (!snapshot)
        return RECURD_FULL;
    return drop_if_redundant(search->cache, snapshot, TIER_HOST) ? RECURD_OK
                                                                 : evict_spill(search, snapshot);
}

static recurd_status push_from_device(const struct search *search, struct snapshot *snapshot)
{
    struct cache *cache = search->cache;
    struct place place;
    if (drop_if_redundant(cache, snapshot, TIER_DEVICE))
        return RECURD_OK;
    if (!place_take(cache, TIER_HOST, snapshot->bytes, &place)) {
        recurd_status status =
            snapshot->bytes <= cache->host.bytes ? relieve_host(search) : RECURD_FULL;
        if (status == RECURD_FULL)
            status = evict_spill(search, snapshot);
        if (status != RECURD_FULL || search->effort != EFFORT_PROMISED ||
            !place_take_overflow(cache, snapshot->bytes, &place))
            return status;
    }
    cache->counters.spills++;
    return copy_then_repeat(copy_to_place(search->op, snapshot, place));
}

/* Whether nothing is using the sequence's slot now. */
static bool may_seal(const struct sequence *sequence)
{
    const struct cache_op *attendant = sequence->attendant;
    return sequence->owing_layers == 0 &&
           (sequence->tickets_out == 0 || (attendant && !attendant->resting));
}

static recurd_status give_up_slot(struct cache_op *op)
{
    struct sequence *sequence = op->sequence;
    if (!sequence->resident || sequence->lease.phase >= LEASE_HELD)
        return RECURD_OK;
    return history_seal(op->cache, sequence, &op->error);
}

static void end_yield(struct cache_op *op)
{
    op->cache->yielding = false;
}

/* Has a busy sequence give up its slot after the work that it has now. */
static recurd_status ask_to_yield(const struct search *search, struct sequence *sequence)
{
    static cache_op_step_fn *const steps[] = {cache_op_await_turn, give_up_slot, NULL};
    static const struct cache_op_plan plan = {steps, end_yield, true};
    struct cache *cache = search->cache;
    if (!cache->yielding)
        cache->yielding = cache_op_start(cache, &plan, sequence, NULL, &search->op->error) != NULL;
    return cache->yielding ? CACHE_WAIT : RECURD_NO_MEMORY;
}

/* Only work that waits may move a pinned sequence, or two pins could chase each other for ever. */
static recurd_status displace_pinned(const struct search *search)
{
    const struct sequence *waiting = search->op->sequence;
    struct sequence *sequence = TAILQ_FIRST(&search->cache->fixed_residents);
    while (sequence && (sequence->lease.phase != LEASE_NONE || sequence == waiting))
        sequence = TAILQ_NEXT(sequence, links[LINK_SLOT]);
    if (!sequence || search->effort != EFFORT_PROMISED || waiting->tickets_out == 0)
        return RECURD_FULL;
    return may_seal(sequence) ? history_seal(search->cache, sequence, &search->op->error)
                              : ask_to_yield(search, sequence);
}

static recurd_status relieve_device(const struct search *search)
{
    struct cache *cache = search->cache;
    if (cache->host.bytes == 0 && !cache->config.has_state_dir && search->effort != EFFORT_PROMISED)
        return RECURD_FULL;
    struct snapshot *snapshot = victim_pick(search, SNAPSHOTS_ON_DEVICE, victim_may_move, 1);
    struct sequence *oldest = TAILQ_FIRST(&cache->residents);
    struct sequence *idle = oldest;
    while (idle && !may_seal(idle))
        idle = TAILQ_NEXT(idle, links[LINK_SLOT]);
    if (idle && (!snapshot || idle->used < snapshot->used))
        return history_seal(cache, idle, &search->op->error);
    if (snapshot)
        return push_from_device(search, snapshot);
    return oldest ? ask_to_yield(search, oldest) : displace_pinned(search);
}

/* Frees memory that holds what is somewhere else too, whatever the order of use. */
static bool drop_redundant_copy(const struct search *search)
{
    struct cache *cache = search->cache;
    struct sequence *sequence = TAILQ_FIRST(&cache->clean_residents);
    while (sequence && !may_seal(sequence))
        sequence = TAILQ_NEXT(sequence, links[LINK_CLEAN]);
    if (sequence)
        return history_seal(cache, sequence, &search->op->error) == RECURD_OK;
    struct snapshot *snapshot = victim_pick(search, SNAPSHOTS_REDUNDANT, victim_may_move, 1);
    if (snapshot)
        snapshot_drop_copy(cache, snapshot, snapshot_tier(snapshot, TIER_DEVICE));
    return snapshot != NULL;
}

/* Whether evicting it frees room in the tier, or in one that the tier can move states to. */
static bool makes_room(const struct search *search, const struct snapshot *snapshot)
{
    const enum tier lowest = evict_can_spill(search) ? TIER_DISK : TIER_HOST;
    return snapshot != search->keep &&
           (snapshot_tier(snapshot, search->tier) <= lowest || snapshot_has_pages(snapshot));
}

/* When nothing can move down. */
static recurd_status last_resort(const struct search *search)
{
    struct cache *cache = search->cache;
    if (drop_redundant_copy(search) ||
        (search->effort >= EFFORT_EVICT && victim_evict(search, makes_room)))
        return RECURD_OK;
    cache->starved = false;
    for (enum io_thread thread = 0; thread < IO_THREAD_SLOT; thread++)
        cache->starved |= cache->queues[thread].running > 0;
    return cache->starved ? CACHE_WAIT : RECURD_FULL;
}

static int by_offset(const void *a, const void *b)
{
    const struct extent *first = a;
    const struct extent *second = b;
    return (first->offset > second->offset) - (first->offset < second->offset);
}

/* Whether leases and declared checkpoints, which cannot move, leave `bytes` in one piece. */
static bool leaves_span(const struct cache *cache, size_t bytes)
{
    const struct pool *pool = &cache->pool;
    const struct room fixed = cache->ledger.fixed;
    const size_t most = (size_t)(cache->lease_count + cache->declared_on_device) + 1;
    const bool is_uniform = cache->model_count == 1 && cache->declared_on_device == 0;
    struct extent *taken = NULL;
    if (is_uniform ||
        fixed.device_bytes + most * bytes + pool->ceded_bytes <= pool->capacity_bytes ||
        !(taken = malloc(most * sizeof *taken)))
        return true;
    size_t count = 0;
    const struct sequence *sequence = NULL;
    TAILQ_FOREACH (sequence, &cache->fixed_residents, links[LINK_SLOT])
        if (sequence->lease.phase != LEASE_NONE)
            taken[count++] = sequence->slot.extent;
    const struct snapshot *snapshot = NULL;
    TAILQ_FOREACH (snapshot, &cache->snapshots[SNAPSHOTS_ON_DEVICE], links[SNAPSHOTS_ON_DEVICE])
        if (snapshot->declared)
            taken[count++] = snapshot->places[TIER_DEVICE].slot.extent;
    qsort(taken, count, sizeof *taken, by_offset);
    taken[count].offset = pool->start_bytes + pool->capacity_bytes - pool->ceded_bytes;
    size_t start = pool->start_bytes;
    size_t i = 0;
    for (; i < count && taken[i].offset - start < bytes; i++)
        start = taken[i].offset + taken[i].bytes;
    const bool found = taken[i].offset >= start + bytes;
    free(taken);
    return found;
}

/* A step never goes back to a way that has failed, since that could undo the next for ever. */
static recurd_status try_to_take(struct search search, size_t bytes, struct place *place)
{
    struct cache *cache = search.cache;
    struct cache_op *op = search.op;
    const uint32_t way = (search.keep ? 1U : 2U) << (2 * search.effort + 6 * search.tier);
    const size_t most = search.tier == TIER_DEVICE ? cache->pool.capacity_bytes : cache->host.bytes;
    if (size_round_up(bytes, POOL_ALIGNMENT) > most || op->dead_ends & way)
        return RECURD_FULL;
    if (cache->crowded)
        return CACHE_WAIT;
    if (place_take(cache, search.tier, bytes, place))
        return RECURD_OK;
    recurd_status status =
        search.tier == TIER_HOST || leaves_span(cache, bytes) ? RECURD_OK : RECURD_FULL;
    while (status == RECURD_OK && !place_take(cache, search.tier, bytes, place)) {
        status = search.tier == TIER_DEVICE ? relieve_device(&search) : relieve_host(&search);
        if (status == RECURD_FULL)
            status = last_resort(&search);
    }
    op->making_room = cache->crowded = status == CACHE_WAIT;
    op->dead_ends |= status == RECURD_FULL ? way : 0;
    return status;
}

recurd_status evict_and_take(struct cache_op *op, enum tier tier, size_t bytes,
                             const struct snapshot *keep, enum effort effort, struct place *place)
{
    struct search search = {op->cache, op, tier, keep, effort ? EFFORT_EVICT : EFFORT_MOVE};
    recurd_status status = try_to_take(search, bytes, place);
    search.effort = effort;
    if (status == RECURD_FULL)
        status = try_to_take(search, bytes, place);
    if (status == RECURD_FULL && effort == EFFORT_PROMISED && tier == TIER_HOST &&
        place_take_overflow(op->cache, bytes, place))
        return RECURD_OK;
    return status == RECURD_FULL ? ledger_refuse(op->cache, bytes, &op->error) : status;
}

recurd_status evict_and_take_memory(struct cache_op *op, const struct snapshot *snapshot,
                                    const struct snapshot *keep, enum effort effort,
                                    struct place *place)
{
    const size_t bytes = snapshot_device_bytes(snapshot);
    const enum effort gentle = effort ? EFFORT_EVICT : EFFORT_MOVE;
    if (!op->cache->crowded && place_take(op->cache, TIER_DEVICE, bytes, place))
        return RECURD_OK;
    recurd_status status = evict_and_take(op, TIER_HOST, snapshot->bytes, keep, gentle, place);
    if (status == RECURD_FULL)
        status = evict_and_take(op, TIER_DEVICE, bytes, keep, gentle, place);
    if (status == RECURD_FULL)
        status = evict_and_take(op, TIER_HOST, snapshot->bytes, keep, effort, place);
    return status;
}

bool evict_take_free(struct cache *cache, const struct snapshot *snapshot, struct place *place)
{
    return !cache->crowded &&
           (place_take(cache, TIER_HOST, snapshot->bytes, place) ||
            place_take(cache, TIER_DEVICE, snapshot_device_bytes(snapshot), place));
}

/* A page does not take a running sequence's slot if the disk can have it instead. */
recurd_status evict_and_take_idlest(struct cache_op *op, const struct snapshot *snapshot,
                                    struct place *place)
{
    struct cache *cache = op->cache;
    const struct snapshot *on_host = TAILQ_FIRST(&cache->snapshots[SNAPSHOTS_ON_HOST]);
    const struct snapshot *on_device = TAILQ_FIRST(&cache->snapshots[SNAPSHOTS_ON_DEVICE]);
    if (evict_take_free(cache, snapshot, place))
        return RECURD_OK;
    recurd_status status = RECURD_FULL;
    if (on_host && (!on_device || on_host->used < on_device->used))
        status = evict_and_take(op, TIER_HOST, snapshot->bytes, NULL, EFFORT_EVICT, place);
    if (status == RECURD_FULL && (on_device || !snapshot->page || !cache->config.has_state_dir))
        status = evict_and_take(op, TIER_DEVICE, snapshot_device_bytes(snapshot), NULL,
                                EFFORT_EVICT, place);
    if (status == RECURD_FULL)
        status = evict_and_take(op, TIER_HOST, snapshot->bytes, NULL, EFFORT_EVICT, place);
    return status;
}

bool evict_and_take_at_once(struct cache_op *op, const struct snapshot *snapshot,
                            struct place *place)
{
    struct cache *cache = op->cache;
    const bool on_host = snapshot->bytes <= cache->host.bytes;
    const struct search search = {cache, op, on_host ? TIER_HOST : TIER_DEVICE, snapshot};
    if (cache->crowded ||
        (!on_host && snapshot_device_bytes(snapshot) > cache->pool.capacity_bytes))
        return false;
    while (!evict_take_free(cache, snapshot, place)) {
        struct snapshot *oldest = victim_pick(
            &search, on_host ? SNAPSHOTS_ON_HOST : SNAPSHOTS_ON_DEVICE, victim_may_move, 1);
        if (!oldest || oldest->used > snapshot->used ||
            !drop_if_redundant(cache, oldest, search.tier))
            return false;
    }
    return true;
}

bool evict_can_free_host(struct cache_op *op, size_t bytes, const struct snapshot *keep)
{
    struct cache *cache = op->cache;
    const struct search search = {cache, op, TIER_HOST, keep, EFFORT_EVICT};
    size_t found = cache->host.extents.free_bytes;
    for (const struct snapshot *each = TAILQ_FIRST(&cache->snapshots[SNAPSHOTS_ON_HOST]);
         each && found < bytes; each = TAILQ_NEXT(each, links[SNAPSHOTS_ON_HOST]))
        if (each->is_on[SNAPSHOTS_EVICTABLE] || each->is_on[SNAPSHOTS_REDUNDANT] ||
            evict_can_take(&search, each))
            found += each->bytes;
    return found >= bytes;
}

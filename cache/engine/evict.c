#include "cache/engine/evict.h"

#include "cache/engine/copy.h"
#include "cache/engine/sweep.h"
#include "cache/objects/history.h"
#include "cache/objects/ledger.h"
#include "protocol/base/size.h"

#include <stdlib.h>

enum {
    CANDIDATES = 64 /* the longest unreferenced; the one of them that is worth least goes */
};

/* One search for room. */
struct search {
    struct cache *cache;
    struct cache_op *op;
    enum tier tier;
    const struct snapshot *keep;
    enum effort effort;
};

typedef bool eligible_fn(const struct search *search, const struct snapshot *snapshot);

/* With the pages that would go with it. */
static size_t own_bytes(const struct snapshot *snapshot)
{
    size_t bytes = snapshot->bytes;
    FOR_EACH_PAGE (page, snapshot) {
        if (snapshot->page || page->references > 1)
            break;
        bytes += page->bytes;
    }
    return bytes;
}

/* What it would cost to recompute, for each byte that it takes and each second unused. */
static double worth(const struct cache *cache, const struct snapshot *snapshot)
{
    const double idle_s = 1 + (double)(cache->now_ms - snapshot->used_ms) / 1000;
    return (double)(snapshot->cost + 1) / (double)own_bytes(snapshot) / idle_s;
}

/* Of the first `candidates` on a list that are eligible, the one worth least; or NULL. */
static struct snapshot *pick(const struct search *search, enum snapshot_list list,
                             eligible_fn *is_eligible, int32_t candidates)
{
    struct snapshot *least = NULL;
    double least_worth = 0;
    for (struct snapshot *each = TAILQ_FIRST(&search->cache->snapshots[list]);
         each && candidates > 0; each = TAILQ_NEXT(each, links[list])) {
        if (!is_eligible(search, each))
            continue;
        candidates--;
        const double its_worth = worth(search->cache, each);
        if (!least || its_worth < least_worth) {
            least = each;
            least_worth = its_worth;
        }
    }
    return least;
}

static bool may_move(const struct search *search, const struct snapshot *snapshot)
{
    return snapshot != search->keep && snapshot->busy == 0;
}

static bool evict_one(const struct search *search, eligible_fn *is_eligible)
{
    struct snapshot *victim = pick(search, SNAPSHOTS_EVICTABLE, is_eligible, CANDIDATES);
    if (!victim)
        return false;
    search->cache->counters.evictions++;
    checkpoint_drop_all_of(search->cache, victim);
    return true;
}

static bool has_tokens(const struct search *search, const struct snapshot *snapshot)
{
    (void)search;
    return snapshot->has_tokens;
}

void evict_tokens(struct cache *cache)
{
    while (cache->ledger.token_bytes > cache->config.token_bytes &&
           evict_one(&(struct search){cache}, has_tokens)) {
    }
}

/* The disk */

/* Whether each sequence that has the snapshot as a save has a later save, or is about to. */
static bool is_outdated(const struct search *search, const struct snapshot *snapshot)
{
    const struct sequence *shedding = search->op->sheds_own_save ? search->op->sequence : NULL;
    const struct checkpoint *each = NULL;
    LIST_FOREACH (each, &snapshot->checkpoints, snapshot_link)
        if (each->saved && each->owner != shedding && each == checkpoint_latest_save(each->owner))
            return false;
    return true;
}

static bool may_lose_files(const struct search *search, const struct snapshot *snapshot)
{
    if (!may_move(search, snapshot) || snapshot->savers > 0)
        return false;
    if (!snapshot->is_on[SNAPSHOTS_AUTO_SAVED])
        return snapshot_is_in(snapshot, TIER_DISK) || snapshot_slowest_tier(snapshot) == TIER_DISK;
    return search->effort == EFFORT_PROMISED ||
           (snapshot->saves > 0 && is_outdated(search, snapshot));
}

/* A checkpoint that is not wholly in memory goes too, so that its pages' files can. */
static void drop_files(const struct search *search, struct snapshot *snapshot)
{
    struct cache *cache = search->cache;
    const struct checkpoint *each = NULL;
    LIST_FOREACH (each, &snapshot->checkpoints, snapshot_link)
        if (each->saved && each == checkpoint_latest_save(each->owner))
            cache_warn(cache,
                       "the disk is full, so sequence \"%.128s\" loses its automatic save at "
                       "position %lld",
                       each->owner->id, (long long)each->position);
    const bool goes = snapshot_slowest_tier(snapshot) == TIER_DISK && snapshot_is_unused(snapshot);
    cache->counters.evictions += goes;
    snapshot_retain(cache, snapshot);
    while (!LIST_EMPTY(&snapshot->files))
        checkpoint_discard_file(cache, LIST_FIRST(&snapshot->files), FILE_GONE);
    if (goes)
        checkpoint_drop_all_of(cache, snapshot);
    snapshot_release(cache, snapshot);
}

/* In the order in which they give way. No snapshot is on two of them. */
static const enum snapshot_list disk_lists[] = {SNAPSHOTS_SPARE_FILE, SNAPSHOTS_EVICTABLE_FILE,
                                                SNAPSHOTS_AUTO_SAVED};

/* Memory does not outlast a stop, so during one no file is spare. */
static size_t disk_list_count(const struct search *search)
{
    return search->effort == EFFORT_MOVE ? !search->cache->stopping
                                         : sizeof disk_lists / sizeof disk_lists[0];
}

/* How far the directory would be over `limit` with `bytes` more, after the next sweep. */
static size_t disk_shortfall(const struct cache *cache, size_t bytes, size_t limit)
{
    const size_t needed = cache->state_dir.used_bytes - cache->state_dir.discarded_bytes +
                          cache->ledger.reserved_disk_bytes + bytes;
    return needed > limit ? needed - limit : 0;
}

/*
 * The bytes of the pages' files that could go if this snapshot lost its own, as all that were
 * tallied before it have. Those are the pages that nothing needs any more, or only in memory.
 */
static size_t tally_chain(const struct cache *cache, const struct snapshot *snapshot, size_t chain)
{
    bool gone = snapshot_is_unused(snapshot);
    bool unsaved = snapshot->demand.saves;
    size_t bytes = 0;
    for (const struct snapshot *each = snapshot_chain(snapshot, chain); each && (gone || unsaved);
         each = each->below) {
        struct page_tally *tally = &each->page->tally;
        if (tally->round != cache->tallies)
            *tally =
                (struct page_tally){cache->tallies, .counted = each->is_on[SNAPSHOTS_SPARE_FILE]};
        gone = gone && ++tally->references == each->references;
        unsaved = unsaved && ++tally->saves == each->saves && each->savers == 0;
        const bool is_spare =
            unsaved && !each->busy && snapshot_tier(each, TIER_DEVICE) < TIER_DISK;
        if ((gone || is_spare) && !tally->counted)
            bytes += snapshot_disk_bytes(each);
        tally->counted |= gone || is_spare;
    }
    return bytes;
}

static size_t tally_files(const struct cache *cache, const struct snapshot *snapshot)
{
    size_t bytes = snapshot_disk_bytes(snapshot);
    for (size_t chain = 0; !snapshot->page && chain < snapshot_chain_count(snapshot); chain++)
        bytes += tally_chain(cache, snapshot, chain);
    return bytes;
}

/* Histories that were set aside give way last, and only to what was promised. */
static struct overtaken *next_overtaken(const struct search *search)
{
    return search->effort == EFFORT_PROMISED ? TAILQ_FIRST(&search->cache->state_dir.overtaken)
                                             : NULL;
}

/* It looks only as far as it must, so its cost follows the request and not the cache's size. */
static bool can_free_disk(const struct search *search, size_t bytes, size_t limit)
{
    const size_t shortfall = disk_shortfall(search->cache, bytes, limit);
    size_t found = 0;
    search->cache->tallies++;
    for (size_t i = 0; i < disk_list_count(search) && bytes <= limit; i++)
        for (const struct snapshot *each = TAILQ_FIRST(&search->cache->snapshots[disk_lists[i]]);
             each && found < shortfall; each = TAILQ_NEXT(each, links[disk_lists[i]]))
            if (may_lose_files(search, each))
                found += tally_files(search->cache, each);
    for (const struct overtaken *each = next_overtaken(search);
         each && found < shortfall && bytes <= limit; each = TAILQ_NEXT(each, link))
        found += each->file->bytes;
    return found >= shortfall;
}

static struct snapshot *pick_for_disk(const struct search *search)
{
    struct snapshot *victim = NULL;
    for (size_t i = 0; !victim && i < disk_list_count(search); i++)
        victim = pick(search, disk_lists[i], may_lose_files, CANDIDATES);
    return victim;
}

static bool free_disk(struct search search, size_t bytes, size_t limit)
{
    if (!search.cache->config.has_state_dir || !can_free_disk(&search, bytes, limit))
        return false;
    const enum effort most = search.effort;
    for (search.effort = EFFORT_MOVE; search.effort <= most; search.effort++) {
        struct snapshot *victim = NULL;
        while (disk_shortfall(search.cache, bytes, limit) > 0 && (victim = pick_for_disk(&search)))
            drop_files(&search, victim);
    }
    search.effort = most;
    for (struct overtaken *oldest;
         disk_shortfall(search.cache, bytes, limit) > 0 && (oldest = next_overtaken(&search));) {
        cache_warn(search.cache, "the disk is full, so %s of sequence \"%.128s\" is removed",
                   state_dir_file_name(oldest->file->number, FILE_OVERTAKEN).text, oldest->id);
        state_dir_drop_overtaken(&search.cache->state_dir, oldest);
    }
    return true;
}

bool evict_reserve_disk(struct cache_op *op, size_t bytes, size_t limit,
                        const struct snapshot *keep, enum effort effort)
{
    if (!free_disk((struct search){op->cache, op, TIER_DISK, keep, effort}, bytes, limit))
        return false;
    op->disk_limit = limit;
    op->reserved_disk_bytes += bytes;
    op->cache->ledger.reserved_disk_bytes += bytes;
    return true;
}

bool evict_for_real_space(struct cache_op *op, size_t bytes)
{
    struct cache *cache = op->cache;
    ledger_measure_disk(cache);
    const size_t capacity = cache->ledger.disk_capacity_bytes;
    free_disk((struct search){cache, op, TIER_DISK, op->snapshot, EFFORT_EVICT}, bytes, capacity);
    return cache->state_dir.discarded_bytes > 0 && cache->state_dir.used_bytes + bytes > capacity;
}

recurd_status evict_await_disk(struct cache_op *op)
{
    const struct state_dir *state_dir = &op->cache->state_dir;
    if (state_dir->discarded_bytes == 0 ||
        state_dir->used_bytes + op->reserved_disk_bytes <= op->disk_limit)
        return RECURD_OK;
    return copy_then_repeat(sweep_names(op));
}

/* Memory. Each function down to last_resort() takes one step, or returns RECURD_FULL. */

/* A disk that has twice refused a write that it seemed to have room for is not asked again. */
static bool can_spill(const struct search *search)
{
    return search->cache->config.has_state_dir && search->op->disk_refusals < 2;
}

/* Before EFFORT_PROMISED it evicts nothing, since last_resort() chooses among all tiers. */
static recurd_status push_to_disk(const struct search *search, struct snapshot *snapshot)
{
    struct cache *cache = search->cache;
    const size_t bytes = snapshot_file_bytes(snapshot);
    ledger_measure_disk(cache);
    const size_t limit = ledger_disk_limit(cache);
    if (!can_spill(search) ||
        (search->effort == EFFORT_PROMISED ? !free_disk(*search, bytes, limit)
                                           : disk_shortfall(cache, bytes, limit) > 0))
        return RECURD_FULL;
    if (cache->state_dir.discarded_bytes > 0 &&
        cache->state_dir.used_bytes + cache->ledger.reserved_disk_bytes + bytes > limit)
        return copy_then_repeat(sweep_names(search->op));
    return copy_then_repeat(copy_spill(search->op, snapshot));
}

static bool drop_if_redundant(struct cache *cache, struct snapshot *snapshot, enum tier tier)
{
    const bool redundant = snapshot_tier(snapshot, tier + 1) != TIER_NONE;
    if (redundant)
        snapshot_drop_copy(cache, snapshot, tier);
    return redundant;
}

static recurd_status relieve_host(const struct search *search)
{
    struct snapshot *snapshot = pick(search, SNAPSHOTS_ON_HOST, may_move, 1);
    if (!snapshot)
        return RECURD_FULL;
    return drop_if_redundant(search->cache, snapshot, TIER_HOST) ? RECURD_OK
                                                                 : push_to_disk(search, snapshot);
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
            status = push_to_disk(search, snapshot);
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
    struct snapshot *snapshot = pick(search, SNAPSHOTS_ON_DEVICE, may_move, 1);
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
    struct snapshot *snapshot = pick(search, SNAPSHOTS_REDUNDANT, may_move, 1);
    if (snapshot)
        snapshot_drop_copy(cache, snapshot, snapshot_tier(snapshot, TIER_DEVICE));
    return snapshot != NULL;
}

/* Whether evicting it frees room in the tier, or in one that the tier can move states to. */
static bool makes_room(const struct search *search, const struct snapshot *snapshot)
{
    const enum tier lowest = can_spill(search) ? TIER_DISK : TIER_HOST;
    return snapshot != search->keep &&
           (snapshot_tier(snapshot, search->tier) <= lowest || snapshot_has_pages(snapshot));
}

/* When nothing can move down. */
static recurd_status last_resort(const struct search *search)
{
    struct cache *cache = search->cache;
    if (drop_redundant_copy(search) ||
        (search->effort >= EFFORT_EVICT && evict_one(search, makes_room)))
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
        struct snapshot *oldest =
            pick(&search, on_host ? SNAPSHOTS_ON_HOST : SNAPSHOTS_ON_DEVICE, may_move, 1);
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
            (can_spill(&search) &&
             can_free_disk(&search, snapshot_file_bytes(each), ledger_disk_limit(cache))))
            found += each->bytes;
    return found >= bytes;
}

/* The errands that open, move and remove a sequence without changing its state. */
#include "cache/engine/evict.h"
#include "cache/engine/residency.h"

bool cache_needs_opening(const struct sequence *sequence)
{
    return sequence->base && (sequence->base->unverified || image_is_lost(sequence->base));
}

/* With nowhere else to be, a new sequence has not got its room until it has a slot. */
static recurd_status take_free_slot(struct errand *errand)
{
    struct cache *cache = errand->cache;
    struct place place;
    if (!errand->sequence->resident && (cache->host.bytes > 0 || cache->folder.present)) {
        if (cache->crowded ||
            !place_take(cache, TIER_DEVICE, model_device_bytes(errand->sequence->model), &place))
            return RECURD_OK;
        place_release(cache, place);
    }
    return residence_bring(errand);
}

static void end_creation(struct errand *errand)
{
    errand_delete_if_failed(errand, errand->sequence);
}

static void end_check(struct errand *errand)
{
    if (errand->error.status)
        sequence_halt(errand->sequence, &errand->error);
}

recurd_status cache_open(struct cache *cache, struct sequence *sequence, bool created,
                         const struct order *order, struct error *error)
{
    static errand_step_fn *const creating[] = {errand_await_turn, take_free_slot, NULL};
    static errand_step_fn *const checking[] = {errand_await_turn, residence_settle, NULL};
    static const struct errand_plan plans[] = {{checking, end_check, true},
                                               {creating, end_creation, true}};
    if (errand_start(cache, &plans[created], sequence, order, error))
        return RECURD_OK;
    if (created)
        cache_delete(cache, sequence);
    return error->status;
}

static recurd_status touch(struct errand *errand)
{
    cache_touch(errand->cache, errand->sequence);
    return RECURD_OK;
}

static errand_step_fn *const fetching_steps[] = {errand_await_turn, residence_bring, touch, NULL};

recurd_status cache_prefetch(struct cache *cache, struct sequence *sequence,
                             const struct order *order, struct error *error)
{
    static const struct errand_plan plan = {fetching_steps, NULL, true};
    if (budget_check_reach(cache, sequence, error))
        return error->status;
    return errand_started(errand_start(cache, &plan, sequence, order, error), error);
}

static void set_pinned(struct cache *cache, struct sequence *sequence, bool pinned)
{
    sequence->pinned = pinned;
    budget_note_fixed(cache, sequence);
}

static void end_pinning(struct errand *errand)
{
    if (errand->error.status)
        set_pinned(errand->cache, errand->sequence, false);
}

recurd_status cache_pin(struct cache *cache, struct sequence *sequence, bool pinned,
                        const struct order *order, struct error *error)
{
    static errand_step_fn *const unpinning_steps[] = {touch, NULL};
    static const struct errand_plan plans[] = {{unpinning_steps},
                                               {fetching_steps, end_pinning, true}};
    if ((pinned && !sequence->fixed &&
         budget_check_device(cache, model_device_bytes(sequence->model), 1, error)) ||
        !errand_start(cache, &plans[pinned], sequence, order, error))
        return error->status;
    set_pinned(cache, sequence, pinned);
    return RECURD_OK;
}

static recurd_status copy_down(struct errand *errand, struct image *image)
{
    struct place place = {TIER_NONE};
    recurd_status status = errand->tier == TIER_HOST
                               ? room_take(errand, TIER_HOST, image->bytes, image, &place)
                               : room_make_on_disk(errand, image, image);
    if (status == RECURD_OK)
        status =
            errand->tier == TIER_HOST ? room_copy(errand, image, place) : room_spill(errand, image);
    return status ? status : CACHE_WAIT;
}

static recurd_status offload(struct errand *errand)
{
    struct sequence *sequence = errand->sequence;
    const recurd_status status = residence_settle(errand);
    if (status || errand_check_halt(errand))
        return status ? status : errand->error.status;
    if (sequence->resident && residence_seal(errand->cache, sequence, &errand->error))
        return errand->error.status;
    struct image *image = sequence->base;
    if (!image || image->blank)
        return RECURD_OK;
    if (image->busy)
        return CACHE_WAIT;
    if (!image_is_in(image, errand->tier))
        return copy_down(errand, image);
    for (enum tier tier = TIER_DEVICE; tier < errand->tier; tier++)
        if (image->in_memory[tier])
            image_drop_copy(errand->cache, image, tier);
    return RECURD_OK;
}

static void end_offload(struct errand *errand)
{
    if (errand->sequence->pinned)
        residence_summon(errand->cache, errand->sequence);
}

recurd_status cache_offload(struct cache *cache, struct sequence *sequence, enum tier tier,
                            const struct order *order, struct error *error)
{
    static errand_step_fn *const steps[] = {errand_await_turn, offload, NULL};
    static const struct errand_plan plan = {steps, end_offload, true};
    if (sequence_check_unleased(sequence, error))
        return error->status;
    if (sequence->pinned)
        return error_set(error, RECURD_CONFLICT, "sequence \"%.128s\" is pinned; unpin it first",
                         sequence->id);
    if (tier == TIER_DISK && !cache->folder.present)
        return error_set(error, RECURD_STORAGE,
                         "there is no disk tier, since the daemon has no --state-dir");
    if (tier == TIER_HOST && cache->host.bytes == 0)
        return error_set(error, RECURD_FULL,
                         "there is no host tier, since the daemon has no --host-memory");
    struct errand *errand = errand_start(cache, &plan, sequence, order, error);
    if (errand)
        errand->tier = tier;
    return errand_started(errand, error);
}

static recurd_status clear(struct errand *errand)
{
    residence_abandon_after(errand->cache, errand->sequence, NULL);
    residence_reset(errand->cache, errand->sequence, NULL);
    return RECURD_OK;
}

static void end_removal(struct errand *errand)
{
    if (errand->error.status)
        error_wrap(&errand->error, "sequence \"%.128s\" is deleted, but may return after a crash",
                   errand->sequence->id);
}

recurd_status cache_remove(struct cache *cache, struct sequence *sequence,
                           const struct order *order, struct error *error)
{
    static errand_step_fn *const steps[] = {errand_await_turn, errand_await_saves, clear,
                                            folder_pay_debt, NULL};
    static const struct errand_plan plan = {steps, end_removal, true};
    if (sequence_check_unleased(sequence, error) ||
        !errand_start(cache, &plan, sequence, order, error))
        return error->status;
    cache_delete(cache, sequence);
    return RECURD_OK;
}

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

static void set_base(struct cache *cache, struct sequence *sequence, struct image *image)
{
    if (image)
        image_retain(cache, image);
    if (sequence->base)
        sequence->base->spilled = NULL;
    image_release(cache, sequence->base);
    sequence->base = image;
}

static void rest_on(struct cache *cache, struct sequence *sequence, struct image *image)
{
    if (sequence->resident) {
        leave_slot(cache, sequence);
        pool_release(&cache->pool, &sequence->slot);
    }
    set_base(cache, sequence, image);
}

/* What it leaves behind is kept for a rewind at most, so that should make way before sequences do.
 */
static void enter_slot(struct cache *cache, struct sequence *sequence, struct slot slot)
{
    const struct checkpoint *mirror = sequence->mirror;
    if (sequence->base && mirror && !mirror->indexed && !mirror->inherited &&
        sequence->base->checkpoint_count == 1)
        image_chill(cache, sequence->base);
    else if (sequence->base)
        image_touch(cache, sequence->base);
    set_base(cache, sequence, NULL);
    sequence->slot = slot;
    sequence->resident = true;
    TAILQ_INSERT_TAIL(&cache->residents, sequence, resident_link);
    cache_touch(cache, sequence);
}

bool residence_may_seal(const struct sequence *sequence)
{
    const struct errand *attendant = sequence->attendant;
    return !sequence->fixed && sequence->owing_layers == 0 &&
           (sequence->tickets_out == 0 || (attendant && !attendant->moving));
}

recurd_status residence_seal(struct cache *cache, struct sequence *sequence, struct error *error)
{
    if (sequence->base)
        return RECURD_OK;
    if (sequence->mirror) {
        rest_on(cache, sequence, sequence->mirror->image);
        return RECURD_OK;
    }
    struct image *image = image_create(cache, sequence->model, NULL, error);
    if (!image)
        return error->status;
    for (int32_t layer = 0; layer < sequence->model->layer_count; layer++)
        image->positions[layer] = sequence->layers[layer].position;
    image->used = sequence->used;
    image->spilled = sequence;
    image->blank = !sequence->resident;
    sequence->base = image;
    if (sequence->resident) {
        leave_slot(cache, sequence);
        image_add_copy(cache, image, (struct place){TIER_DEVICE, sequence->slot});
    }
    return RECURD_OK;
}

void residence_abandon_after(struct cache *cache, struct sequence *sequence,
                             const struct checkpoint *last)
{
    declaration_abandon_all(cache, sequence);
    checkpoint_disown_after(cache, sequence, last);
    cache->folder.owed |= sequence->stored;
}

void residence_reset(struct cache *cache, struct sequence *sequence, struct checkpoint *checkpoint)
{
    struct image *image = checkpoint ? checkpoint->image : NULL;
    rest_on(cache, sequence, image);
    sequence_drop_drafts(cache, sequence);
    for (int32_t layer = 0; layer < sequence->model->layer_count; layer++) {
        struct sequence_layer *track = &sequence->layers[layer];
        track->position = track->promised.position = image ? image->positions[layer] : 0;
        sequence_set_fault(sequence, layer, RECURD_OK);
        if (checkpoint && checkpoint->drafts) {
            sequence_set_draft(cache, sequence, layer, checkpoint->drafts[layer]);
            checkpoint->drafts[layer] = (struct state_draft){0};
        }
    }
    sequence->mirror = checkpoint;
    if (image)
        image_touch(cache, image);
    upkeep_note_reset(cache, sequence);
}

/* Nobody has been told of a base that was never read, so only one that was needs a new epoch. */
static void fall_back(struct cache *cache, struct sequence *sequence)
{
    const bool known = !sequence->base->unverified;
    struct checkpoint *checkpoint = checkpoint_before(sequence, INT64_MAX);
    residence_abandon_after(cache, sequence, checkpoint);
    residence_reset(cache, sequence, checkpoint);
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

recurd_status residence_settle(struct errand *errand)
{
    struct sequence *sequence = errand->sequence;
    while (sequence->base) {
        const recurd_status status = room_verify(errand, sequence->base);
        if (status || !image_is_lost(sequence->base))
            return status;
        fall_back(errand->cache, sequence);
    }
    return RECURD_OK;
}

/* Whether only this sequence would ever copy the base from the device. */
static bool may_take_over(const struct sequence *sequence)
{
    const struct image *base = sequence->base;
    const struct checkpoint *mirror = sequence->mirror;
    if (!base || !base->in_memory[TIER_DEVICE] || base->busy || base->attachments.bytes > 0)
        return false;
    return base->references == 1 || (base->references == 2 && mirror && !mirror->indexed &&
                                     image_tier(base, TIER_HOST) != TIER_NONE);
}

/* With no other room left, the checkpoints that share the base give way, unless one is held. */
static bool evict_base(struct cache *cache, const struct sequence *sequence)
{
    struct image *base = sequence->base;
    if (!base || base->holds > 0 || base->saves > 0 || base->checkpoint_count == 0 ||
        base->references != base->checkpoint_count + 1)
        return false;
    cache->counters.evictions++;
    checkpoint_drop_all_of(cache, base);
    return true;
}

static void land_load(struct errand *errand)
{
    errand->sequence->loading = false;
    if (errand->error.status == RECURD_OK)
        enter_slot(errand->cache, errand->sequence, errand->move.place.slot);
}

static recurd_status load(struct errand *errand)
{
    struct sequence *sequence = errand->sequence;
    const size_t bytes = sequence->model->slot_bytes;
    const size_t room = model_device_bytes(sequence->model);
    struct place place;
    errand->loads = true;
    recurd_status status = room_take(errand, TIER_DEVICE, room, sequence->base, &place);
    if (status == RECURD_FULL && sequence->base)
        status = room_take(errand, TIER_DEVICE, room, NULL, &place);
    if (status)
        return status;
    sequence->loading = true;
    move_fetch(errand,
               (struct move){.land = land_load,
                             .source = sequence->base,
                             .has_place = true,
                             .place = place,
                             .spans = {{place_address(errand->cache, place), NULL, bytes}}});
    return CACHE_WAIT;
}

recurd_status residence_bring(struct errand *errand)
{
    struct cache *cache = errand->cache;
    struct sequence *sequence = errand->sequence;
    while (!sequence->resident) {
        if (sequence->loading || (sequence->attendant && sequence->attendant != errand))
            return CACHE_WAIT;
        if (sequence->base && image_is_lost(sequence->base))
            fall_back(cache, sequence);
        if (sequence_check_halt(sequence, &errand->error))
            return errand->error.status;
        if (may_take_over(sequence)) {
            enter_slot(cache, sequence, image_take_copy(cache, sequence->base, TIER_DEVICE).slot);
            break;
        }
        const recurd_status status = load(errand);
        if (status != RECURD_FULL || !evict_base(cache, sequence))
            return status;
    }
    return RECURD_OK;
}

static recurd_status bring_if_wanted(struct errand *errand)
{
    const struct sequence *sequence = errand->sequence;
    const bool wanted = sequence->tickets_out > 0 || (sequence->pinned && !sequence->deleted);
    return wanted ? residence_bring(errand) : RECURD_OK;
}

static void end_summons(struct errand *errand)
{
    errand->sequence->summoned = false;
    if (errand->error.status)
        sequence_halt(errand->sequence, &errand->error);
}

void residence_summon(struct cache *cache, struct sequence *sequence)
{
    static errand_step_fn *const steps[] = {bring_if_wanted, NULL};
    static const struct errand_plan plan = {steps, end_summons};
    struct error error;
    if (sequence->resident || sequence->summoned)
        return;
    sequence->summoned = errand_start(cache, &plan, sequence, NULL, &error) != NULL;
    if (!sequence->summoned)
        sequence_halt(sequence, &error);
}

recurd_status residence_ready(struct cache *cache, struct sequence *sequence, int32_t layer,
                              struct error *error)
{
    if (!sequence->halt)
        residence_summon(cache, sequence);
    if (sequence_check_halt(sequence, error))
        return error->status;
    return sequence->resident && !sequence->layers[layer].owes ? RECURD_OK : CACHE_WAIT;
}

static void note_write(struct cache *cache, struct sequence *sequence)
{
    sequence->mirror = NULL;
    cache_touch(cache, sequence);
    upkeep_note_write(cache, sequence);
}

void residence_note_advance(struct cache *cache, struct sequence *sequence, int32_t layer,
                            int32_t tokens)
{
    sequence->layers[layer].position += tokens;
    note_write(cache, sequence);
    if (!TAILQ_EMPTY(&sequence->declarations))
        declaration_note_advance(cache, sequence, layer, tokens);
}

void residence_note_set(struct cache *cache, struct sequence *sequence)
{
    note_write(cache, sequence);
    declaration_abandon_all(cache, sequence);
}

static recurd_status give_up_slot(struct errand *errand)
{
    struct sequence *sequence = errand->sequence;
    if (!sequence->resident || sequence->fixed)
        return RECURD_OK;
    return residence_seal(errand->cache, sequence, &errand->error);
}

static void end_yield(struct errand *errand)
{
    errand->cache->yielding = false;
}

bool residence_ask_to_yield(struct cache *cache)
{
    static errand_step_fn *const steps[] = {errand_await_turn, give_up_slot, NULL};
    static const struct errand_plan plan = {steps, end_yield, true};
    struct sequence *sequence = TAILQ_FIRST(&cache->residents);
    struct error error;
    while (sequence && sequence->fixed)
        sequence = TAILQ_NEXT(sequence, resident_link);
    if (sequence && !cache->yielding)
        cache->yielding = errand_start(cache, &plan, sequence, NULL, &error) != NULL;
    return sequence && cache->yielding;
}

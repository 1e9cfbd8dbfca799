#include "cache/ops/scheduled_checkpoint.h"

#include "cache/engine/evict.h"
#include "protocol/base/size.h"

#include <inttypes.h>

int32_t declaration_cut(const struct sequence *sequence, int32_t layer, int32_t tokens)
{
    const int64_t position = sequence->layers[layer].position;
    const struct checkpoint *next = TAILQ_FIRST(&sequence->declarations);
    while (next && next->position <= position)
        next = TAILQ_NEXT(next, link);
    return next && next->position - position < tokens ? (int32_t)(next->position - position)
                                                      : tokens;
}

/* Until then its image is busy, and so stays where it is. The caller inherits the reference. */
static void withdraw(struct cache *cache, struct sequence *sequence, struct checkpoint *declared)
{
    struct image *image = declared->image;
    TAILQ_REMOVE(&sequence->declarations, declared, link);
    declared->unfilled = 0;
    image->busy--;
    if (image->in_memory[TIER_DEVICE])
        budget_count(&cache->budget.fixed, image->model, image->bytes, false);
}

static void abandon(struct cache *cache, struct sequence *sequence, struct checkpoint *declared)
{
    withdraw(cache, sequence, declared);
    checkpoint_set_held(cache, declared, false);
    checkpoint_release(cache, declared);
}

void declaration_abandon_all(struct cache *cache, struct sequence *sequence)
{
    for (struct checkpoint *each = TAILQ_FIRST(&sequence->declarations), *next; each; each = next) {
        next = TAILQ_NEXT(each, link);
        abandon(cache, sequence, each);
    }
}

static void complete(struct cache *cache, struct sequence *sequence, struct checkpoint *declared)
{
    withdraw(cache, sequence, declared);
    declared->serial = declared->edition = cache_next_serial(cache);
    image_touch(cache, declared->image);
    checkpoint_list(cache, declared, sequence);
    checkpoint_index(cache, declared);
    checkpoint_release_holds(cache, declared);
    checkpoint_release(cache, declared);
}

static recurd_status copy_layer(struct errand *errand)
{
    const struct sequence *sequence = errand->sequence;
    const struct model_layer *layer = &sequence->model->layers[errand->layer];
    const char *from = errand->cache->pool.base + sequence->slot.extent.offset;
    char *to = image_address(errand->cache, errand->image);
    const size_t bytes = size_round_up(op_layout(&layer->shape).bytes, POOL_ALIGNMENT);
    if (sequence_check_layer_sound(sequence, errand->layer, &errand->error))
        return errand->error.status;
    return move_copy(
        errand,
        (struct move){.reads_slot = true,
                      .spans = {{to + layer->state_offset, from + layer->state_offset, bytes},
                                {to + layer->progress_offset, from + layer->progress_offset,
                                 sizeof(struct advance_progress)}}});
}

static void end_copy(struct errand *errand)
{
    struct sequence *sequence = errand->sequence;
    struct checkpoint *declared = errand->checkpoint;
    sequence->layers[errand->layer].owes = false;
    sequence->owing_layers--;
    if (declared->unfilled > 0 && errand->error.status)
        abandon(errand->cache, sequence, declared);
    else if (declared->unfilled > 0 && --declared->unfilled == 0)
        complete(errand->cache, sequence, declared);
}

static bool start_copy(struct cache *cache, struct sequence *sequence, int32_t layer,
                       struct checkpoint *declared)
{
    static errand_step_fn *const steps[] = {copy_layer, NULL};
    static const struct errand_plan plan = {steps, end_copy};
    struct error error;
    struct errand *errand = errand_start(cache, &plan, sequence, NULL, &error);
    if (!errand)
        return false;
    errand_set_checkpoint(errand, declared);
    errand->layer = layer;
    sequence->layers[layer].owes = true;
    sequence->owing_layers++;
    return true;
}

void declaration_note_advance(struct cache *cache, struct sequence *sequence, int32_t layer,
                              int32_t tokens)
{
    const int64_t position = sequence->layers[layer].position;
    for (struct checkpoint *each = TAILQ_FIRST(&sequence->declarations), *next; each; each = next) {
        next = TAILQ_NEXT(each, link);
        const bool reached = position - tokens < each->position && each->position <= position;
        if (reached && (each->position < position || !start_copy(cache, sequence, layer, each)))
            abandon(cache, sequence, each);
    }
}

/* The first at or after the order's position; or NULL. */
static struct checkpoint *find_place(const struct errand *errand, int32_t *count)
{
    struct checkpoint *found = NULL;
    struct checkpoint *each = NULL;
    TAILQ_FOREACH (each, &errand->sequence->declarations, link) {
        ++*count;
        if (!found && each->position >= errand->order.at.value)
            found = each;
    }
    return found;
}

static recurd_status check(struct errand *errand)
{
    const struct sequence *sequence = errand->sequence;
    const int64_t position = errand->order.at.value;
    int32_t count = 0;
    const struct checkpoint *next = find_place(errand, &count);
    const bool again = next && next->position == position;
    if (errand->leased)
        return error_set(&errand->error, RECURD_LEASED,
                         "sequence \"%.128s\" is leased, so its holder must stop at position "
                         "%" PRId64 " and checkpoint there",
                         sequence->id, position);
    if (!again && count == DECLARATION_MOST)
        return error_set(&errand->error, RECURD_TOO_LARGE,
                         "sequence \"%.128s\" has %d declared checkpoints, which is the limit",
                         sequence->id, DECLARATION_MOST);
    if (budget_check(errand->cache, sequence->model,
                     sequence->model->slot_bytes + errand->order.attachments.bytes,
                     again ? next->image->bytes : 0, &errand->error))
        return errand->error.status;
    errand->image =
        image_create(errand->cache, sequence->model, &errand->order.attachments, &errand->error);
    return errand->image ? RECURD_OK : errand->error.status;
}

/* As its room lands, before anything can move that down. */
static void declare(struct errand *errand)
{
    if (errand->error.status)
        return;
    struct cache *cache = errand->cache;
    struct sequence *sequence = errand->sequence;
    struct image *image = errand->image;
    for (int32_t layer = 0; layer < image->model->layer_count; layer++)
        image->positions[layer] = errand->order.at.value;
    struct checkpoint *declared =
        checkpoint_create(cache, image, errand->order.tokens, &errand->error);
    if (!declared)
        return;
    declared->unfilled = image->model->layer_count;
    checkpoint_set_held(cache, declared, true);
    image->busy++;
    if (image->in_memory[TIER_DEVICE])
        budget_count(&cache->budget.fixed, image->model, image->bytes, true);

    struct checkpoint *next = find_place(errand, &(int32_t){0});
    if (next)
        TAILQ_INSERT_BEFORE(next, declared, link);
    else
        TAILQ_INSERT_TAIL(&sequence->declarations, declared, link);
    if (next && next->position == declared->position)
        abandon(cache, sequence, next);
    errand->outcome.position = declared->position;
    errand->outcome.declared = true;
}

/* It cannot move until it is filled, so on the device it must leave its sequence a slot. */
static recurd_status take_room(struct errand *errand)
{
    struct cache *cache = errand->cache;
    struct image *image = errand->image;
    const struct model *model = image->model;
    const bool apart = !errand->sequence->fixed;
    struct place place;
    recurd_status status = RECURD_FULL;
    if (cache->host.bytes >= 2 * image->bytes)
        status = room_take(errand, TIER_HOST, image->bytes, NULL, &place);
    if (status == RECURD_FULL &&
        !budget_check_device(cache, image_device_bytes(image) + apart * model_device_bytes(model),
                             1 + apart, &errand->error))
        status = room_take(errand, TIER_DEVICE, image_device_bytes(image), NULL, &place);
    if (status)
        return status;
    char *to = place_address(cache, place);
    return move_copy(errand, (struct move){.land = declare,
                                           .has_place = true,
                                           .place = place,
                                           .target = image,
                                           .spans = {{to, NULL, model->layers[0].state_offset},
                                                     {to + model->slot_bytes, errand->order.data,
                                                      image->attachments.bytes}}});
}

errand_step_fn *const declaration_steps[] = {check, take_room, NULL};

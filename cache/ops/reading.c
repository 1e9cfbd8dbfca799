/* The errands that copy a state or its attachments out of the cache, from any tier. */
#include "cache/ops/capture.h"

#include <stdlib.h>

static recurd_status allocate(struct errand *errand, size_t bytes)
{
    if (!errand->outcome.data)
        errand->outcome.data = calloc(1, bytes);
    return errand->outcome.data
               ? RECURD_OK
               : error_set(&errand->error, RECURD_NO_MEMORY, "no memory to read the state");
}

/* A damaged file does not fail a move, since the image may have another. */
static void note_success(struct errand *errand)
{
    errand->fetched = errand->error.status == RECURD_OK;
}

static recurd_status fetch(struct errand *errand, size_t offset)
{
    struct image *image = errand->image;
    if (errand->fetched)
        return RECURD_OK;
    const size_t bytes = image->bytes - offset;
    if (image->blank)
        return allocate(errand, bytes);
    if (image_is_lost(image))
        return error_set(&errand->error, RECURD_DAMAGED,
                         "a file of sequence \"%.128s\" was damaged, and is set aside",
                         errand->sequence->id);
    const struct order *order = &errand->order;
    void *to = order->room && !errand->outcome.data ? order->room(order->context, bytes) : NULL;
    if (!to && allocate(errand, bytes))
        return errand->error.status;
    move_fetch(errand, (struct move){.land = note_success,
                                     .source = image,
                                     .offset = offset,
                                     .spans = {{to ? to : errand->outcome.data, NULL, bytes}}});
    return CACHE_WAIT;
}

static recurd_status choose_state(struct errand *errand)
{
    struct sequence *sequence = errand->sequence;
    struct checkpoint *named = NULL;
    if (capture_find(errand, &named))
        return errand->error.status;
    errand_set_checkpoint(errand, named ? named : sequence->mirror);
    if (!errand->image)
        errand_set_image(errand, sequence->base);
    return RECURD_OK;
}

static recurd_status copy_state(struct errand *errand)
{
    const struct sequence *sequence = errand->sequence;
    const size_t bytes = sequence->model->slot_bytes;
    if (errand->image)
        return fetch(errand, 0);
    if (allocate(errand, bytes))
        return errand->error.status;
    const char *slot = errand->cache->pool.base + sequence->slot.extent.offset;
    return sequence->resident
               ? move_copy(errand, (struct move){.reads_slot = true,
                                                 .spans = {{errand->outcome.data, slot, bytes}}})
               : RECURD_OK;
}

recurd_status cache_read_state(struct cache *cache, struct sequence *sequence,
                               const struct order *order, struct error *error)
{
    static errand_step_fn *const steps[] = {
        errand_await_turn, residence_settle, errand_check_halt,     capture_observe,
        choose_state,      copy_state,       capture_observe_again, NULL};
    static const struct errand_plan plan = {steps, NULL, true};
    return errand_started(errand_start(cache, &plan, sequence, order, error), error);
}

static recurd_status choose_cargo(struct errand *errand)
{
    const struct sequence *sequence = errand->sequence;
    const struct wire_optional at = errand->order.at;
    errand_set_checkpoint(errand, at.present ? checkpoint_at(sequence, at.value)
                                             : checkpoint_before(sequence, INT64_MAX));
    if (!errand->checkpoint && at.present)
        return error_set(&errand->error, RECURD_NOT_FOUND,
                         "sequence \"%.128s\" has no checkpoint at position %lld", sequence->id,
                         (long long)at.value);
    if (!errand->checkpoint)
        return error_set(&errand->error, RECURD_NOT_FOUND, "sequence \"%.128s\" has no checkpoint",
                         sequence->id);
    errand->outcome.position = errand->checkpoint->position;
    errand_leave_turn(errand);
    return RECURD_OK;
}

static recurd_status copy_attachments(struct errand *errand)
{
    const struct image *image = errand->image;
    return image->attachments.bytes > 0 ? fetch(errand, image->model->slot_bytes) : RECURD_OK;
}

recurd_status cache_read_cargo(struct cache *cache, struct sequence *sequence, bool attachments,
                               const struct order *order, struct error *error)
{
    static errand_step_fn *const finding[] = {errand_await_turn, choose_cargo, NULL};
    static errand_step_fn *const reading[] = {errand_await_turn, choose_cargo, copy_attachments,
                                              NULL};
    static const struct errand_plan plans[] = {{finding, NULL, true}, {reading, NULL, true}};
    return errand_started(errand_start(cache, &plans[attachments], sequence, order, error), error);
}

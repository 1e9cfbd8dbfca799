#include "cache/ops/capture.h"

#include "cache/engine/evict.h"
#include "cache/ops/lease.h"
#include "cache/ops/scheduled_checkpoint.h"

#include <inttypes.h>
#include <stdlib.h>

static const char *slot_of(const struct errand *errand)
{
    return errand->cache->pool.base + errand->sequence->slot.extent.offset;
}

/* If its holder has ended since, the sequence is lost, and the slot tells nothing. */
static bool reads_slot(const struct errand *errand)
{
    const enum lease_phase phase = errand->sequence->lease.phase;
    return errand->leased && (phase == LEASE_HELD || phase == LEASE_RETURNED);
}

static recurd_status read_progress(struct errand *errand, void (*land)(struct errand *errand))
{
    const size_t bytes = (size_t)errand->sequence->model->layer_count * sizeof *errand->progress;
    if (!errand->progress)
        errand->progress = malloc(bytes);
    if (!errand->progress)
        return error_set(&errand->error, RECURD_NO_MEMORY, "no memory for the positions");
    return move_copy(
        errand, (struct move){.land = land, .spans = {{errand->progress, slot_of(errand), bytes}}});
}

static void take_in_progress(struct errand *errand)
{
    if (errand->error.status == RECURD_OK && reads_slot(errand))
        lease_observe(errand->sequence, errand->progress);
}

recurd_status capture_observe(struct errand *errand)
{
    return reads_slot(errand) ? read_progress(errand, take_in_progress) : RECURD_OK;
}

static void compare_progress(struct errand *errand)
{
    const struct sequence *sequence = errand->sequence;
    if (errand->error.status || sequence_check_sound(sequence, &errand->error))
        return;
    for (int32_t layer = 0; layer < sequence->model->layer_count; layer++)
        if (errand->progress[layer].position != errand->outcome.position)
            error_set(&errand->error, RECURD_NOT_WHOLE,
                      "sequence \"%.128s\" was advanced while it was copied; wait for its stream "
                      "first",
                      sequence->id);
}

recurd_status capture_observe_again(struct errand *errand)
{
    return errand->leased && !errand->checkpoint ? read_progress(errand, compare_progress)
                                                 : RECURD_OK;
}

static recurd_status check_whole(struct errand *errand)
{
    const struct sequence *sequence = errand->sequence;
    if (sequence_check_sound(sequence, &errand->error))
        return errand->error.status;
    if (errand->drafted)
        return error_set(&errand->error, RECURD_NOT_WHOLE,
                         "sequence \"%.128s\" is not whole: a draft is pending; commit it first",
                         sequence->id);
    return sequence_check_level(sequence, &errand->error);
}

recurd_status capture_find(struct errand *errand, struct checkpoint **named)
{
    const struct sequence *sequence = errand->sequence;
    const struct wire_optional at = errand->order.at;
    *named = at.present ? checkpoint_at(sequence, at.value) : NULL;
    errand->outcome.position = *named ? at.value : sequence->layers[0].position;
    if (*named)
        return RECURD_OK;
    if (!at.present || at.value == sequence->layers[0].position)
        return check_whole(errand);
    const struct checkpoint *declared = TAILQ_FIRST(&sequence->declarations);
    while (declared && declared->position != at.value)
        declared = TAILQ_NEXT(declared, link);
    if (declared)
        return error_set(&errand->error, RECURD_NOT_WHOLE,
                         "the checkpoint at position %" PRId64 " of sequence \"%.128s\" is "
                         "declared, but not every layer has reached it",
                         at.value, sequence->id);
    return error_set(&errand->error, RECURD_NOT_FOUND,
                     "sequence \"%.128s\" has no checkpoint at position %" PRId64, sequence->id,
                     at.value);
}

struct checkpoint *capture_mirror(struct cache *cache, struct sequence *sequence,
                                  struct error *error)
{
    if (sequence->mirror || residence_seal(cache, sequence, error))
        return sequence->mirror;
    struct image *image = sequence->base;
    struct checkpoint *made = checkpoint_create(cache, image, NULL, error);
    if (!made)
        return NULL;
    const struct record *spill = image->spilled == sequence ? LIST_FIRST(&image->records) : NULL;
    if (spill) {
        made->serial = spill->serial;
        made->edition = spill->edition;
    }
    sequence->mirror = made;
    checkpoint_list(cache, made, sequence);
    checkpoint_release(cache, made);
    if (sequence->pinned)
        residence_summon(cache, sequence);
    return sequence->mirror;
}

static bool lies_ahead(const struct errand *errand)
{
    const struct sequence *sequence = errand->sequence;
    for (int32_t layer = 0; layer < sequence->model->layer_count; layer++)
        if (sequence->layers[layer].position >= errand->order.at.value)
            return false;
    return errand->order.at.present && !errand->branch;
}

static recurd_status check_token_count(struct errand *errand, int64_t position)
{
    const struct prompt *tokens = errand->order.tokens;
    if (!tokens || (int64_t)tokens->count == position)
        return RECURD_OK;
    return error_set(&errand->error, RECURD_INVALID,
                     "there are %zu token ids, but the checkpoint is at position %" PRId64
                     "; give all the ids up to there",
                     tokens->count, position);
}

static recurd_status turn_to_declaring(struct errand *errand)
{
    if (errand->role)
        return error_set(&errand->error, RECURD_INVALID,
                         "position %" PRId64 " lies ahead of sequence \"%.128s\"; declare a "
                         "checkpoint there, and save it once every layer has passed",
                         errand->order.at.value, errand->sequence->id);
    if (sequence_check_sound(errand->sequence, &errand->error) ||
        check_token_count(errand, errand->order.at.value))
        return errand->error.status;
    return errand_turn_to(errand, declaration_steps);
}

/* A fork's own checkpoint is not held, and a save's has its room on the disk. */
static recurd_status check_budget(struct errand *errand, const struct checkpoint *old)
{
    const struct sequence *sequence = errand->sequence;
    const struct attachments *attached = &errand->order.attachments;
    const size_t bytes = attached->count > 0 || !old ? sequence->model->slot_bytes + attached->bytes
                                                     : old->image->bytes;
    if (errand->branch || errand->role || (old && old->saved) ||
        (old && attached->count == 0 && old->image->holds + old->image->saves > 0))
        return RECURD_OK;
    const struct checkpoint *held = TAILQ_LAST(&sequence->checkpoints, checkpoint_list);
    while (held && !held->held)
        held = TAILQ_PREV(held, checkpoint_list, link);
    if (held && old && held->serial > old->serial)
        return RECURD_OK;
    const size_t freed = held && held->image->holds == 1 ? held->image->bytes : 0;
    if (budget_check(errand->cache, sequence->model, bytes, freed, &errand->error))
        return error_wrap(&errand->error, "cannot checkpoint sequence \"%.128s\"", sequence->id);
    return RECURD_OK;
}

recurd_status capture_choose(struct errand *errand)
{
    struct sequence *sequence = errand->sequence;
    struct checkpoint *old = NULL;
    if (lies_ahead(errand))
        return turn_to_declaring(errand);
    if (capture_find(errand, &old) || check_token_count(errand, errand->outcome.position))
        return errand->error.status;
    if (!old && sequence->mirror && !sequence->mirror->whole)
        sequence->mirror = NULL;
    old = old ? old : sequence->mirror;
    if (old && old->saving && !errand->branch)
        return CACHE_WAIT;
    if (check_budget(errand, old))
        return errand->error.status;
    if (!old && !errand->leased && !(old = capture_mirror(errand->cache, sequence, &errand->error)))
        return errand->error.status;
    errand_set_checkpoint(errand, old);
    return RECURD_OK;
}

recurd_status capture_check_intact(struct errand *errand)
{
    if (errand->checkpoint->listed && !image_is_lost(errand->image))
        return RECURD_OK;
    return error_set(&errand->error, RECURD_DAMAGED,
                     "the file of the checkpoint at position %" PRId64
                     " was damaged, and is set aside",
                     errand->checkpoint->position);
}

static recurd_status verify(struct errand *errand)
{
    const recurd_status status = room_verify(errand, errand->image);
    return status ? status : capture_check_intact(errand);
}

/* Makes the successor, unless the checkpoint has all that the order gives. */
recurd_status capture_prepare(struct errand *errand)
{
    struct cache *cache = errand->cache;
    const struct order *order = &errand->order;
    const struct checkpoint *old = errand->checkpoint;
    const recurd_status status = old ? verify(errand) : RECURD_OK;
    const bool same_image = old && order->attachments.count == 0;
    if (status || (same_image && (!order->tokens || prompt_equal(order->tokens, old->tokens))))
        return status;

    struct model *model = errand->sequence->model;
    struct image *image = same_image
                              ? image_retain(cache, old->image)
                              : image_create(cache, model, &order->attachments, &errand->error);
    if (!image)
        return errand->error.status;
    for (int32_t layer = 0; !same_image && layer < model->layer_count; layer++)
        image->positions[layer] = errand->outcome.position;
    errand->successor = checkpoint_create(
        cache, image, order->tokens || !old ? order->tokens : old->tokens, &errand->error);
    image_release(cache, image);
    if (errand->successor && old)
        errand->successor->serial = old->serial;
    return errand->successor ? RECURD_OK : errand->error.status;
}

recurd_status capture_copy(struct errand *errand)
{
    struct image *source = errand->image;
    const struct image *image = errand->successor ? errand->successor->image : source;
    if (image == source)
        return RECURD_OK;
    return room_assemble(
        errand, errand->successor,
        (struct move){.source = source,
                      .reads_slot = !source,
                      .spans = {{NULL, source ? NULL : slot_of(errand), image->model->slot_bytes},
                                {NULL, errand->order.data, image->attachments.bytes}}});
}

/* A save that is replaced stands until its successor has been saved too. */
recurd_status capture_enlist(struct errand *errand)
{
    struct cache *cache = errand->cache;
    struct sequence *sequence = errand->sequence;
    struct checkpoint *old = errand->checkpoint;
    struct checkpoint *successor = errand->successor;
    if (!successor)
        return RECURD_OK;
    if (image_is_lost(successor->image))
        return error_set(&errand->error, RECURD_DAMAGED, "the checkpoint's file was damaged");
    checkpoint_list(cache, successor, sequence);
    if (old && sequence->mirror == old)
        sequence->mirror = successor;
    if (old && old->saved > errand->role)
        errand->role = old->saved;
    if (old && old->indexed)
        prefixes_remove(&cache->prefixes, old);
    checkpoint_index(cache, successor);
    if (old && old->listed && !old->saved)
        checkpoint_drop(cache, old);
    errand_set_checkpoint(errand, successor);
    return RECURD_OK;
}

/* The part of cache.h that makes, finds and ends sequences. */
#include "cache/engine/maintenance.h"
#include "cache/engine/residency.h"
#include "cache/ops/scheduled_checkpoint.h"
#include "protocol/base/limits.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

enum {
    FIRST_NUMBERS = 64
};

static uint64_t hash_key(const struct cache *cache, const char *tenant, const char *id)
{
    const uint64_t seed = XXH3_64bits_withSeed(tenant, strlen(tenant), cache->hash_seed);
    return XXH3_64bits_withSeed(id, strlen(id), seed);
}

recurd_status cache_find(const struct cache *cache, const char *tenant, const char *id,
                         struct sequence **sequence, struct error *error)
{
    struct table_link *link = table_first(&cache->sequences, hash_key(cache, tenant, id));
    for (; link; link = table_next(link)) {
        *sequence = TABLE_ENTRY(link, struct sequence, link);
        if (strcmp((*sequence)->id, id) == 0 && strcmp((*sequence)->model->tenant, tenant) == 0)
            return RECURD_OK;
    }
    *sequence = NULL;
    error_set(error, RECURD_NOT_FOUND, "there is no sequence \"%.128s\"", id);
    return RECURD_NOT_FOUND;
}

static bool has_free_number(struct cache *cache)
{
    if (cache->free_number_count > 0)
        return true;
    const int32_t had = cache->number_count;
    if (had > INT32_MAX / 2)
        return false;
    const int32_t count = had ? 2 * had : FIRST_NUMBERS;
    struct sequence **by_number =
        (struct sequence **)reallocarray((void *)cache->by_number, count, sizeof(void *));
    cache->by_number = by_number ? by_number : cache->by_number;
    int32_t *free_numbers = reallocarray(cache->free_numbers, count, sizeof *free_numbers);
    cache->free_numbers = free_numbers ? free_numbers : cache->free_numbers;
    if (!by_number || !free_numbers)
        return false;
    for (int32_t number = count - 1; number >= had; number--) {
        by_number[number] = NULL;
        free_numbers[cache->free_number_count++] = number;
    }
    cache->number_count = count;
    return true;
}

recurd_status cache_admit(struct cache *cache, struct model *model, const char *id,
                          struct sequence **sequence, struct error *error)
{
    uint64_t epoch = 0;
    if (cache_draw_bits(&epoch, error))
        return error->status;
    const size_t bytes =
        sizeof **sequence + (size_t)model->layer_count * sizeof(struct sequence_layer);
    struct sequence *self = has_free_number(cache) ? calloc(1, bytes + strlen(id) + 1) : NULL;
    if (!self) {
        error_set(error, RECURD_NO_MEMORY, "no memory for another sequence");
        return RECURD_NO_MEMORY;
    }
    self->id = memcpy((char *)self + bytes, id, strlen(id) + 1);
    self->epoch = epoch;
    self->model = model;
    self->number = cache->free_numbers[--cache->free_number_count];
    TAILQ_INIT(&self->checkpoints);
    TAILQ_INIT(&self->scheduled_checkpoints);

    table_add(&cache->sequences, &self->link, hash_key(cache, model->tenant, id));
    TAILQ_INSERT_TAIL(&cache->by_use, self, use_link);
    cache_touch(cache, self);
    cache->by_number[self->number] = self;
    cache->sequence_count++;
    model->sequences++;
    budget_count(&cache->budget.promised, model, model->slot_bytes, true);
    *sequence = self;
    return RECURD_OK;
}

recurd_status cache_create(struct cache *cache, struct model *model, const char *id,
                           struct sequence **sequence, struct error *error)
{
    if (id[0] == '\0' || strlen(id) > LIMIT_ID_BYTES)
        error_set(error, RECURD_INVALID, "a sequence's id has 1 to %d bytes, not %zu",
                  LIMIT_ID_BYTES, strlen(id));
    else if (!budget_check(cache, model, model->slot_bytes, 0, error) &&
             !cache_admit(cache, model, id, sequence, error))
        return RECURD_OK;
    return error_wrap(error, "cannot create sequence \"%.128s\"", id);
}

void cache_reap(struct cache *cache, struct sequence *sequence)
{
    if (!sequence->deleted || sequence->tickets_out > 0 || sequence->ops > 0)
        return;
    struct model *model = sequence->model;
    sequence->pinned = false;
    budget_note_fixed(cache, sequence);
    scheduled_checkpoint_abandon_all(cache, sequence);
    checkpoint_disown_after(cache, sequence, NULL);
    residency_reset(cache, sequence, NULL);
    maintenance_forget(sequence);

    cache->by_number[sequence->number] = NULL;
    cache->free_numbers[cache->free_number_count++] = sequence->number;
    budget_count(&cache->budget.promised, model, model->slot_bytes, false);
    model->sequences--;
    for (int32_t layer = 0; layer < model->layer_count; layer++)
        for (size_t i = 0; i < SEQUENCE_RECEIPTS; i++)
            receipt_release(sequence->layers[layer].receipts[i]);
    receipt_release(sequence->receipt);
    free(sequence->halt_message);
    free(sequence);
}

void cache_delete(struct cache *cache, struct sequence *sequence)
{
    if (sequence->deleted)
        return;
    table_remove(&cache->sequences, &sequence->link);
    TAILQ_REMOVE(&cache->by_use, sequence, use_link);
    sequence->deleted = true;
    cache->sequence_count--;
    cache_reap(cache, sequence);
}

static void lift_halt(struct sequence *sequence)
{
    free(sequence->halt_message);
    sequence->halt_message = NULL;
    sequence->halt = RECURD_OK;
}

void cache_return_ticket(struct cache *cache, struct sequence *sequence, int32_t layer)
{
    struct sequence_layer *track = &sequence->layers[layer];
    assert(track->serving < track->next_ticket);
    if (++track->serving == track->next_ticket) {
        assert(track->changes == track->promised.changes);
        track->promised.position = track->position; /* they differ if a change stopped short */
    }
    if (--sequence->tickets_out == 0 && sequence->halt)
        lift_halt(sequence);
    if (sequence->save_list)
        maintenance_note_rest(cache, sequence, layer);
    cache_reap(cache, sequence);
}

void cache_touch(struct cache *cache, struct sequence *sequence)
{
    sequence->used = ++cache->uses;
    sequence->used_ms = cache->now_ms;
    if (!sequence->deleted) {
        TAILQ_REMOVE(&cache->by_use, sequence, use_link);
        TAILQ_INSERT_TAIL(&cache->by_use, sequence, use_link);
    }
    if (sequence->resident) {
        TAILQ_REMOVE(&cache->residents, sequence, resident_link);
        TAILQ_INSERT_TAIL(&cache->residents, sequence, resident_link);
    }
}

struct sequence *cache_next(const struct cache *cache, int64_t *cursor)
{
    while (*cursor < cache->number_count) {
        struct sequence *sequence = cache->by_number[(*cursor)++];
        if (sequence && !sequence->deleted)
            return sequence;
    }
    return NULL;
}

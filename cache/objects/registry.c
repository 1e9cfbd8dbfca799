#include "cache/objects/registry.h"

#include "cache/memory/rings.h"
#include "cache/objects/history.h"
#include "cache/objects/ledger.h"
#include "cache/objects/page.h"
#include "protocol/base/limits.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

enum {
    FIRST_NUMBERS = 64
};

recurd_status cache_find_model(const struct cache *cache, const char *tenant, const char *name,
                               struct model **model, struct error *error)
{
    for (*model = LIST_FIRST(&cache->models); *model; *model = LIST_NEXT(*model, link))
        if (strcmp((*model)->name, name) == 0 && strcmp((*model)->tenant, tenant) == 0)
            return RECURD_OK;
    error_set(error, RECURD_NOT_FOUND, "there is no model \"%.128s\"; define it first", name);
    return RECURD_NOT_FOUND;
}

recurd_status cache_define(struct cache *cache, struct model *model, struct model **defined,
                           struct error *error)
{
    struct error absent;
    recurd_status status = RECURD_OK;
    if (cache_find_model(cache, model->tenant, model->name, defined, &absent) == RECURD_OK) {
        status = model_check_same(*defined, model, error);
    } else if (cache->model_count == CACHE_MAX_MODELS) {
        status = error_set(error, RECURD_FULL, "%d models are defined already; undefine one",
                           CACHE_MAX_MODELS);
    } else {
        rings_lay_out(cache, model);
        LIST_INSERT_HEAD(&cache->models, model, link);
        model->instance = ++cache->definitions;
        cache->model_count++;
        *defined = model;
        return RECURD_OK;
    }
    model_release(model);
    return status;
}

void registry_forget_model(struct cache *cache, struct model *model)
{
    for (struct checkpoint *each = TAILQ_FIRST(&cache->orphans), *next; each; each = next) {
        next = TAILQ_NEXT(each, link);
        if (each->snapshot->model == model)
            checkpoint_drop(cache, each);
    }
    for (size_t i = 0; i < MODEL_FILES; i++) {
        if (model->disk_files[i])
            state_dir_rename(&cache->state_dir, model->disk_files[i], FILE_GONE);
        model->disk_files[i] = NULL;
    }
    page_forget_names(cache, model);
    model->undefined = true;
    cache->state_dir.pending_deletes = cache->config.has_state_dir;
    LIST_REMOVE(model, link);
    cache->model_count--;
    model_release(model);
}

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

recurd_status registry_admit(struct cache *cache, struct model *model, const char *id,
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
    TAILQ_INIT(&self->retired);
    TAILQ_INIT(&self->scheduled_checkpoints);

    table_add(&cache->sequences, &self->link, hash_key(cache, model->tenant, id));
    sequence_enlist(self, LINK_USE, &cache->by_use);
    sequence_touch(cache, self);
    cache->by_number[self->number] = self;
    cache->sequence_count++;
    model->sequences++;
    ledger_add(&cache->ledger.promised, ledger_slot_room(cache, model));
    *sequence = self;
    return RECURD_OK;
}

recurd_status cache_create(struct cache *cache, struct model *model, const char *id,
                           struct sequence **sequence, struct error *error)
{
    if (id[0] == '\0' || strlen(id) > LIMIT_ID_BYTES)
        error_set(error, RECURD_INVALID, "a sequence's id has 1 to %d bytes, not %zu",
                  LIMIT_ID_BYTES, strlen(id));
    else if (!ledger_check(cache, model, ledger_slot_room(cache, model), (struct room){0}, error) &&
             !registry_admit(cache, model, id, sequence, error))
        return RECURD_OK;
    return error_wrap(error, "cannot create sequence \"%.128s\"", id);
}

void registry_reap(struct cache *cache, struct sequence *sequence)
{
    if (!sequence->deleted || sequence->tickets_out > 0 || sequence->ops > 0)
        return;
    struct model *model = sequence->model;
    sequence->pinned = false;
    history_note_fixed(cache, sequence);
    sequence->stored = false;
    history_abandon_after(cache, sequence, NULL);
    history_reset(cache, sequence, NULL);
    sequence_enlist(sequence, LINK_CLEAN, NULL);

    cache->by_number[sequence->number] = NULL;
    cache->free_numbers[cache->free_number_count++] = sequence->number;
    ledger_subtract(&cache->ledger.promised, ledger_slot_room(cache, model));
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
    sequence_enlist(sequence, LINK_USE, NULL);
    sequence_enlist(sequence, LINK_UPLOAD, NULL);
    sequence_enlist(sequence, LINK_TEMPORARY, NULL);
    sequence->deleted = true;
    cache->sequence_count--;
    registry_reap(cache, sequence);
}

static void lift_halt(struct sequence *sequence)
{
    free(sequence->halt_message);
    sequence->halt_message = NULL;
    sequence->halt = RECURD_OK;
}

/* Work on a layer has ended, so this may be the moment for an automatic save. */
static void note_rest(struct cache *cache, struct sequence *sequence, int32_t layer)
{
    const int64_t every = cache->config.save_tokens;
    if (sequence->lists[LINK_SAVE] == &cache->unsaved && every > 0 &&
        sequence->layers[layer].position - sequence->saved_position >= every)
        sequence_enlist(sequence, LINK_SAVE, &cache->due);
    if (sequence->lists[LINK_SAVE] == &cache->due && sequence_will_be_whole(sequence))
        sequence_enlist(sequence, LINK_SAVE, &cache->ripe);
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
    note_rest(cache, sequence, layer);
    registry_reap(cache, sequence);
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

#include "cache/cache.h"

#include "protocol/limits.h"

#include <assert.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <xxhash.h>

recurd_status cache_draw_bits(uint64_t *bits, struct error *error)
{
    if (getentropy(bits, sizeof *bits) != 0)
        return error_set(error, RECURD_UNSUPPORTED, "the system gives no random numbers: %s",
                         strerror(errno));
    *bits += *bits == 0;
    return RECURD_OK;
}

recurd_status cache_init(struct cache *cache, struct device *device, size_t pool_bytes,
                         int32_t max_sequences, struct error *error)
{
    *cache = (struct cache){0};
    receipt_book_init(&cache->receipts, CACHE_KEPT_REPLY_BYTES);
    if (pool_init(&cache->pool, device, pool_bytes, max_sequences, error))
        return error->status;
    cache->buckets = calloc((size_t)cache->pool.slot_count, sizeof *cache->buckets);
    cache->by_slot = calloc((size_t)cache->pool.slot_count, sizeof(struct sequence *));
    if (!cache->buckets || !cache->by_slot)
        return error_set(error, RECURD_NO_MEMORY, "no memory for the table of sequences");
    return cache_draw_bits(&cache->hash_seed, error);
}

static void free_sequence(struct sequence *sequence)
{
    for (int32_t layer = 0; layer < sequence->model->layer_count; layer++)
        for (size_t i = 0; i < SEQUENCE_RECEIPTS; i++)
            receipt_release(sequence->layers[layer].receipts[i]);
    free(sequence->id);
    free(sequence);
}

void cache_destroy(struct cache *cache)
{
    for (int32_t index = 0; cache->by_slot && index < cache->pool.slot_count; index++)
        if (cache->by_slot[index])
            free_sequence(cache->by_slot[index]);
    for (struct model *model = LIST_FIRST(&cache->models), *next; model; model = next) {
        next = LIST_NEXT(model, link);
        model_destroy(model);
    }
    free(cache->buckets);
    free(cache->by_slot);
    pool_destroy(&cache->pool);
}

recurd_status cache_find_model(const struct cache *cache, const char *name, struct model **model,
                               struct error *error)
{
    for (*model = LIST_FIRST(&cache->models); *model; *model = LIST_NEXT(*model, link))
        if (strcmp((*model)->name, name) == 0)
            return RECURD_OK;
    error_set(error, RECURD_NOT_FOUND, "there is no model \"%.128s\"; define it first", name);
    return RECURD_NOT_FOUND;
}

recurd_status cache_define(struct cache *cache, struct model *model, struct error *error)
{
    struct model *defined = NULL;
    struct error absent;
    recurd_status status = RECURD_OK;
    if (cache_find_model(cache, model->name, &defined, &absent) == RECURD_OK) {
        status = model_check_same(defined, model, error);
    } else if (cache->model_count == CACHE_MAX_MODELS) {
        status = error_set(error, RECURD_FULL, "%d models are defined already; undefine one",
                           CACHE_MAX_MODELS);
    } else {
        LIST_INSERT_HEAD(&cache->models, model, link);
        model->instance = ++cache->definitions;
        cache->model_count++;
        return RECURD_OK;
    }
    model_destroy(model);
    return status;
}

recurd_status cache_undefine(struct cache *cache, const char *name, struct error *error)
{
    struct model *model = NULL;
    if (cache_find_model(cache, name, &model, error))
        return error->status;
    if (model->sequences > 0 || model->requests > 0)
        return error_set(error, RECURD_CONFLICT,
                         "model \"%.128s\" is in use; delete its sequences first", name);
    LIST_REMOVE(model, link);
    cache->model_count--;
    model_destroy(model);
    return RECURD_OK;
}

static struct sequence_bucket *bucket_of(const struct cache *cache, const char *id)
{
    const uint64_t hash = XXH3_64bits_withSeed(id, strlen(id), cache->hash_seed);
    return &cache->buckets[hash % (uint64_t)cache->pool.slot_count];
}

recurd_status cache_find(const struct cache *cache, const char *id, struct sequence **sequence,
                         struct error *error)
{
    for (*sequence = LIST_FIRST(bucket_of(cache, id)); *sequence;
         *sequence = LIST_NEXT(*sequence, link))
        if (strcmp((*sequence)->id, id) == 0)
            return RECURD_OK;
    error_set(error, RECURD_NOT_FOUND, "there is no sequence \"%.128s\"", id);
    return RECURD_NOT_FOUND;
}

recurd_status cache_create(struct cache *cache, struct model *model, const char *id,
                           struct sequence **sequence, struct error *error)
{
    if (id[0] == '\0' || strlen(id) > LIMIT_ID_BYTES)
        return error_set(error, RECURD_INVALID, "a sequence's id has 1 to %d bytes, not %zu",
                         LIMIT_ID_BYTES, strlen(id));
    struct sequence *created =
        calloc(1, sizeof *created + (size_t)model->layer_count * sizeof created->layers[0]);
    char *own_id = strdup(id);
    if (!created || !own_id) {
        free(created);
        free(own_id);
        return error_set(error, RECURD_NO_MEMORY, "no memory for another sequence");
    }
    created->id = own_id;
    created->model = model;
    if (cache_draw_bits(&created->epoch, error) ||
        pool_reserve(&cache->pool, model->slot_bytes, &created->slot, error)) {
        free_sequence(created);
        return error->status;
    }

    LIST_INSERT_HEAD(bucket_of(cache, id), created, link);
    cache->by_slot[created->slot.index] = created;
    cache->sequence_count++;
    model->sequences++;
    *sequence = created;
    return RECURD_OK;
}

static void reap(struct cache *cache, struct sequence *sequence)
{
    if (!sequence->deleted || sequence->tickets_out > 0)
        return;
    cache->by_slot[sequence->slot.index] = NULL;
    pool_release(&cache->pool, &sequence->slot);
    sequence->model->sequences--;
    free_sequence(sequence);
}

void cache_delete(struct cache *cache, struct sequence *sequence)
{
    if (sequence->deleted)
        return;
    LIST_REMOVE(sequence, link);
    sequence->deleted = true;
    cache->sequence_count--;
    reap(cache, sequence);
}

void cache_return_ticket(struct cache *cache, struct sequence *sequence, int32_t layer)
{
    struct sequence_layer *track = &sequence->layers[layer];
    assert(track->serving < track->next_ticket);
    if (++track->serving == track->next_ticket) {
        assert(track->changes == track->promised.changes);
        track->promised.position = track->position; /* they differ if a change stopped short */
    }
    sequence->tickets_out--;
    reap(cache, sequence);
}

const struct sequence *cache_next(const struct cache *cache, int64_t *cursor)
{
    while (*cursor < cache->pool.slot_count) {
        const struct sequence *sequence = cache->by_slot[(*cursor)++];
        if (sequence && !sequence->deleted)
            return sequence;
    }
    return NULL;
}

struct advance_states cache_states(const struct cache *cache, const struct model_layer *layer)
{
    char *base = cache->pool.base;
    float *states = (float *)(base + layer->state_offset);
    return (struct advance_states){
        .initial = states,
        .final = states,
        .progress = (struct advance_progress *)(base + layer->progress_offset),
        .slot_offsets = (const int64_t *)base,
        .slot_count = cache->pool.slot_count,
    };
}

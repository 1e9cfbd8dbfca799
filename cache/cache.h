/*
 * The models and sequences that a daemon holds, and the pool that they share. This is bookkeeping:
 * it runs on the loop's thread and never waits. transfer.h moves the bytes.
 */
#ifndef CACHE_CACHE_H
#define CACHE_CACHE_H

#include "cache/sequence.h"
#include "kernels/advance.h"

enum {
    CACHE_MAX_MODELS = 1024,
    CACHE_KEPT_REPLY_BYTES = 64 << 20
};

LIST_HEAD(sequence_bucket, sequence);

struct cache {
    struct pool pool;
    struct receipt_book receipts;
    LIST_HEAD(, model) models;
    int64_t model_count;
    uint64_t definitions;
    struct sequence_bucket *buckets; /* by id; as many as there are slots */
    uint64_t hash_seed;
    struct sequence **by_slot;
    int64_t sequence_count;
    LIST_HEAD(, sequence) leased;
    int64_t lease_count;
};

/* 64 random bits, never all zero. */
recurd_status cache_draw_bits(uint64_t *bits, struct error *error);

/* The cache must be destroyed even if this fails. */
recurd_status cache_init(struct cache *cache, struct device *device, size_t pool_bytes,
                         int32_t max_sequences, struct error *error);
void cache_destroy(struct cache *cache);

/* Takes `model`, and destroys it unless its name is new. */
recurd_status cache_define(struct cache *cache, struct model *model, struct error *error);
recurd_status cache_undefine(struct cache *cache, const char *name, struct error *error);
recurd_status cache_find_model(const struct cache *cache, const char *name, struct model **model,
                               struct error *error);

recurd_status cache_find(const struct cache *cache, const char *id, struct sequence **sequence,
                         struct error *error);

/* Reserves a slot for a new id. The first work on the sequence must be transfer_prepare(). */
recurd_status cache_create(struct cache *cache, struct model *model, const char *id,
                           struct sequence **sequence, struct error *error);

/* Frees the id at once, and the sequence and its slot when no ticket is out. */
void cache_delete(struct cache *cache, struct sequence *sequence);

/* Ends the turn of the ticket being served. The sequence may be gone afterwards. */
void cache_return_ticket(struct cache *cache, struct sequence *sequence, int32_t layer);

/* The first sequence at or after `*cursor`, which moves past it; or NULL. A listing starts at 0. */
const struct sequence *cache_next(const struct cache *cache, int64_t *cursor);

/* Where kernels find a layer's states, given the slots' indices. Any thread may call this. */
struct advance_states cache_states(const struct cache *cache, const struct model_layer *layer);

#endif

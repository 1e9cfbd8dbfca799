/*
 * The one account of room. Every live sequence is promised a state's worth, shared or not. So is
 * each snapshot that must be kept, once, with its attachments. An operation works out what it would
 * add, has that checked here, and only then acts, so a refusal changes nothing.
 *
 * The promises must fit twice: within the tiers' budgets, so that every sequence can advance, and
 * in the file system's real space, so that a clean stop can write them all. The account is in
 * bytes, while a state lies in one piece. Where gaps defeat it, engine/evict.h uses the overflow.
 *
 * Every check fails with RECURD_FULL, and a message that names the remedy.
 */
#ifndef CACHE_OBJECTS_LEDGER_H
#define CACHE_OBJECTS_LEDGER_H

#include "cache/objects/core.h"

/* The room of one state of `bytes`, whose file takes `extra_bytes` more for tokens and names. */
struct room ledger_room(const struct cache *cache, const struct model *model, size_t bytes,
                        size_t extra_bytes);

static inline struct room ledger_slot_room(const struct cache *cache, const struct model *model)
{
    return ledger_room(cache, model, model->slot_bytes, 0);
}

/* A bound on the file of a state of `bytes`. */
size_t ledger_file_bytes(const struct model *model, size_t bytes);

/* The same two for a page. */
struct room ledger_page_room(const struct cache *cache, size_t bytes, size_t extra_bytes);
size_t ledger_page_file_bytes(size_t bytes);

void ledger_add(struct room *total, struct room room);
void ledger_subtract(struct room *total, struct room room);

/* Whether `wanted` can be promised too, by an operation that also gives `freed` back. */
recurd_status ledger_check(struct cache *cache, const struct model *model, struct room wanted,
                           struct room freed, struct error *error);

/* The same for what needs no slot to run in. */
recurd_status ledger_check_stored(struct cache *cache, const struct model *model,
                                  struct room wanted, struct room freed, struct error *error);

/* Whether `bytes` of the device, in `slots` pieces, fit beside what is fixed there. */
recurd_status ledger_check_device(const struct cache *cache, size_t bytes, int64_t slots,
                                  struct error *error);

/* Reads the disk's free space again, unless the disk's thread is changing it. */
void ledger_measure_disk(struct cache *cache);

/* What the state directory may take now: its budget, or less if others have filled the disk. */
size_t ledger_disk_limit(const struct cache *cache);

/* Word the refusal of a state of `bytes`: by every tier, and by the disk. */
recurd_status ledger_refuse(const struct cache *cache, size_t bytes, struct error *error);
recurd_status ledger_refuse_file(const struct cache *cache, size_t bytes, struct error *error);

#endif

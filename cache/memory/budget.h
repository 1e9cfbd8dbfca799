/*
 * What has been promised room. Every live sequence has a slot's worth reserved in some tier, shared
 * or not, and so does each checkpoint that is held. Moves therefore always find room, once they
 * have evicted what was promised nothing. Loop thread only.
 */
#ifndef CACHE_MEMORY_BUDGET_H
#define CACHE_MEMORY_BUDGET_H

#include "cache/objects/snapshot.h"

struct amount {
    size_t bytes;
    size_t device_bytes; /* the same with the rings */
    int64_t count;
};

struct budget {
    struct amount promised;
    struct amount fixed; /* of that, what cannot leave the device: pins, leases and declarations */
};

void budget_count(struct amount *tally, const struct model *model, size_t bytes, bool adds);

/* RECURD_FULL unless one more state of `bytes` can be promised, once one of `freed` has gone. */
recurd_status budget_check(const struct cache *cache, const struct model *model, size_t bytes,
                           size_t freed, struct error *error);

/* Likewise for one more save. */
recurd_status budget_check_save(const struct cache *cache, const struct model *model, size_t bytes,
                                struct error *error);

/* pool_cede(), unless that would break a promise. */
recurd_status budget_cede(struct cache *cache, size_t bytes, struct error *error);

/* RECURD_FULL unless `bytes` of the device, in `count` pieces, fit beside what is fixed there. */
recurd_status budget_check_device(const struct cache *cache, size_t bytes, int64_t count,
                                  struct error *error);

/* The same for a sequence that is to be advanced, pinned or leased. */
recurd_status budget_check_reach(const struct cache *cache, const struct sequence *sequence,
                                 struct error *error);

/* After a sequence's pin or lease has changed. */
void budget_note_fixed(struct cache *cache, struct sequence *sequence);

/* Says that every tier is full, and what to do about it. Returns RECURD_FULL. */
recurd_status budget_refuse(const struct cache *cache, size_t bytes, struct error *error);

/* At least what the file of a snapshot of `bytes` takes, if its id and attachments' names are
 * short.
 */
size_t budget_file_bytes(const struct model *model, size_t bytes);

#endif

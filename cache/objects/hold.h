/*
 * A hold keeps states and pages from eviction for a caller, and has their room promised. It is on a
 * hit, whose parts the caller is going to read; or it is an offer, which gathers the parts that the
 * caller puts. Taking a hold fails with RECURD_FULL if the ledger cannot promise that room, and
 * then changes nothing. Loop thread only.
 */
#ifndef CACHE_OBJECTS_HOLD_H
#define CACHE_OBJECTS_HOLD_H

#include "cache/objects/checkpoint.h"
#include "cache/objects/page.h"

struct hold {
    int32_t references;
    struct model *model; /* of the first state */

    bool has_lent;
    uint64_t lent_at; /* the cache's count of drops from the host, at the first loan */

    /* Only an offer has these. */
    struct prompt *tokens;
    struct paging paging;
    struct page_name *names;
    size_t page_count;
    struct room claim; /* for the pages that it does not have yet */

    /* A hit has a state for each rank. An offer has its pages and then a state, each NULL so far.
     */
    size_t count;
    struct snapshot *held[];
};

/* Each gives one reference, or NULL. The offer takes over `names`, which page_names() gave. */
struct hold *hold_hit(struct cache *cache, struct checkpoint *const *checkpoints, size_t count,
                      struct error *error);
struct hold *hold_offer(struct cache *cache, struct model *model, struct prompt *tokens,
                        const struct paging *paging, struct page_name *names, struct error *error);
void hold_release(struct cache *cache, struct hold *hold); /* takes NULL too */

static inline struct hold *hold_retain(struct hold *hold)
{
    hold->references++;
    return hold;
}

/* The rest is for offers. The state has the index `page_count`. */

/* Whether it has that part. A page that another caller has put meanwhile is taken now. */
bool hold_has(struct cache *cache, struct hold *hold, size_t index);

/* How many pages it has, from the first on. */
size_t hold_leading_pages(const struct hold *hold);

/* The snapshot that a part will be, with one reference and no copy; or NULL. */
struct snapshot *hold_create_part(struct cache *cache, const struct hold *hold, size_t index,
                                  struct error *error);

/* Takes in that snapshot, once it has a copy. */
void hold_add(struct cache *cache, struct hold *hold, size_t index, struct snapshot *part);

/* RECURD_INVALID if a page has not been put; RECURD_DAMAGED if one has been lost since. */
recurd_status hold_link_pages(struct cache *cache, const struct hold *hold, struct error *error);

/* NULL if there is no hold, or it has no pages. */
static inline struct snapshot *hold_last_page(const struct hold *hold)
{
    return hold && hold->page_count > 0 ? hold->held[hold->page_count - 1] : NULL;
}

#endif

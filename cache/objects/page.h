/*
 * A page is bytes that belong to a range of tokens, such as attention's keys and values. Its name
 * is a SHA-256 of the name of the page before it and of its own token ids and context. Before the
 * first page stands a hash of the tenant, the model, its revision, the salt and the paging. So a
 * name is the same on every daemon, and what is missing can be told before any byte has moved.
 *
 * A large attachment is a page too, with no tokens and no page before it. ops/attaching.h names it.
 *
 * A page is created without a copy, and is named in the table once it has one. It goes with its
 * last reference. Only lack of memory can fail a call. Loop thread only, unless a function says
 * otherwise.
 */
#ifndef CACHE_OBJECTS_PAGE_H
#define CACHE_OBJECTS_PAGE_H

#include "cache/objects/snapshot.h"

/* One for each page of the tokens, for the caller to free(); or NULL. Any thread may call this. */
struct page_name *page_names(const struct model *model, const struct prompt *tokens,
                             const struct paging *paging, struct error *error);

struct page_spec {
    struct page_name name;
    struct page_name parent;
    const int32_t *ids;
    size_t token_count;
    size_t bytes;
};

/* One reference. */
struct snapshot *page_create(struct cache *cache, struct model *model, const struct page_spec *spec,
                             struct error *error);

/* The page of that name; or NULL. It may not have the one before it as `below` yet. */
struct snapshot *page_find(const struct cache *cache, const struct page_name *name);

/* Lets page_find() find it, unless another page has its name. Returns the one that is found. */
struct snapshot *page_publish(struct cache *cache, struct snapshot *page);

/* From now on page_find() misses it; or all of a model's. What refers to a page still has it. */
void page_forget_name(struct cache *cache, struct snapshot *page);
void page_forget_names(struct cache *cache, const struct model *model);

/* Makes each page from this one down refer to the one before. Returns false if one is missing. */
bool page_link(struct cache *cache, struct snapshot *last);

/* Whether a linked chain has just the pages into which the paging cuts that many tokens. */
bool page_chain_fits(struct snapshot *last, const struct paging *paging, size_t tokens);

/* Gives a state that has no copy yet the cut of its pages, and the name of the last. */
recurd_status page_describe_state(struct snapshot *state, const struct paging *paging,
                                  const struct page_name *last, struct error *error);

/* The same, and the state refers to that page, which has been linked, at once. */
recurd_status page_give(struct cache *cache, struct snapshot *state, const struct paging *paging,
                        struct snapshot *last, struct error *error);

/*
 * Gives a new state the pages that its attachments name. One that page_find() lacks is created,
 * with no copy, or else is RECURD_NOT_FOUND.
 */
recurd_status page_attach(struct cache *cache, struct snapshot *state, bool creates,
                          struct error *error);

/* Whether none of a state's pages is lost. */
bool page_all_there(const struct snapshot *state);

/* Whether a page has a file that a restart would find. */
static inline bool page_is_written(const struct snapshot *page)
{
    return !LIST_EMPTY(&page->files) && !LIST_FIRST(&page->files)->doubtful;
}

/* A bound on the files that have yet to be written for a state's pages. */
size_t page_unwritten_bytes(const struct snapshot *state);

/* The bytes of all of a state's pages, those of its attachments too. */
size_t page_total_bytes(const struct snapshot *state);

#endif

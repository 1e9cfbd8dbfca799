/*
 * A snapshot is a slot's bytes at one moment, followed by any small attachments. It never changes,
 * so it can be shared, and can have a copy in each tier at once. The tiers hold nothing else but
 * the slots of resident sequences. Loop thread only, except that what never changes may be read.
 *
 * A page (page.h) is a snapshot too, of bytes that are no slot. A state keeps its last page and
 * those of its large attachments alive, and each page the one before it. What a snapshot is needed
 * for, it asks of those pages too.
 *
 * Whoever changes a snapshot's counts or copies calls snapshot_reconsider(), which derives from
 * them its claim in the ledger and the lists that eviction picks from. A snapshot whose last copy
 * turned out to be damaged is lost.
 */
#ifndef CACHE_OBJECTS_SNAPSHOT_H
#define CACHE_OBJECTS_SNAPSHOT_H

#include "cache/memory/place.h"

/* Tensors that lie one after another. */
struct attachments {
    const struct safetensors_entry *entries;
    size_t count;
    size_t bytes;
    const struct page_name *pages; /* NULL if they lie behind the slot; else the page of each */
};

/* The caller frees the entries, which point into the file. */
recurd_status attachments_of_file(const struct state_file *file, struct attachments *attachments,
                                  struct error *error);

/* A bound on what their names and shapes add to a file's header. */
size_t attachments_header_bytes(const struct attachments *attachments);

/* How many of a page's counts would go, while engine/evict_disk.c adds up what could be freed. */
struct page_tally {
    uint64_t round;
    int64_t references;
    int32_t saves;
    bool counted;
};

/* What only a page has. Its names and ids never change. */
struct page {
    struct table_link link;
    struct snapshot *snapshot;
    bool is_named; /* it is in the table, where page_find() finds it */
    struct page_name name;
    struct page_name parent;
    struct page_tally tally;
    size_t token_count;
    int32_t ids[];
};

/* What a snapshot asks of the pages below it. Each is one of their counts of that name. */
struct demand {
    bool holds;
    bool saves; /* it has a file that outlasts a restart, or is about to */
    bool asked_saves;
};

struct snapshot {
    struct model *model;
    size_t bytes;
    size_t extra_bytes; /* that token ids and the attachments' names may add to its file */
    struct attachments attachments;
    bool has_tokens; /* `extra_bytes` includes them */
    bool blank;      /* all zero, so it needs no copy */
    bool unverified; /* it was found on the disk, and has not been read yet */
    bool declared;   /* it waits to be filled, and cannot move */
    bool broken;     /* one of its pages is lost */
    bool was_put;    /* with no sequence behind it, so its file is more than a spill */

    struct page *page;          /* NULL for a state */
    struct snapshot *below;     /* a state's last page, or the page before a page; or NULL */
    struct snapshot **attached; /* NULL, or each attachment's page; none if it has no bytes */
    struct demand demand;       /* as those pages have counted it */
    struct paging paging;       /* of a state; it owns the layout */
    struct page_name last_page; /* of a state, even before it has `below` */

    int64_t references;
    int64_t checkpoint_count; /* how many of the references are listed checkpoints */
    int32_t standing;         /* sequences whose current state it is */
    int32_t holds;            /* checkpoints that may not be evicted */
    int32_t saves;
    int32_t asked_saves; /* those that are not automatic */
    int32_t savers;      /* operations that rely on its files staying */
    int32_t writing;     /* full files of it that are being written */
    int32_t busy;        /* reads and writes under way; no copy may go meanwhile */
    LIST_HEAD(, checkpoint) checkpoints;
    struct sequence *spilled; /* whose running state it is, if it has never been a checkpoint */

    bool in_memory[TIER_DISK];
    struct place places[TIER_DISK];
    uint64_t left_host; /* the cache's count of drops, when its copy on the host last went */
    LIST_HEAD(, disk_file) files; /* full ones, newest first */

    uint64_t used; /* the cache's count of uses, when this was last used */
    int64_t used_ms;
    int64_t cost;        /* the tokens that would have to be sent again without it */
    uint64_t counted_in; /* the latest listing that has added up its bytes */
    int32_t heirs;       /* of one that was put: how many others were put that go on from it */
    struct room claim;
    bool is_on[SNAPSHOT_LISTS];
    TAILQ_ENTRY(snapshot) links[SNAPSHOT_LISTS];

    int64_t positions[];
};

/* A state's pages lie in chains: one for its tokens, and one for each attachment that is a page. */
static inline size_t snapshot_chain_count(const struct snapshot *snapshot)
{
    return 1 + (snapshot->attached ? snapshot->attachments.count : 0);
}

static inline struct snapshot *snapshot_chain(const struct snapshot *snapshot, size_t chain)
{
    return chain == 0 ? snapshot->below : snapshot->attached[chain - 1];
}

/* From a chain's last page, which may be NULL, to its first. */
#define FOR_EACH_IN_CHAIN(each, last)                                                              \
    for (struct snapshot * (each) = (last); (each); (each) = (each)->below)

/* `break` goes on with the next chain. */
#define FOR_EACH_PAGE(each, state)                                                                 \
    for (size_t chain = 0; chain < snapshot_chain_count(state); chain++)                           \
        FOR_EACH_IN_CHAIN (each, snapshot_chain(state, chain))

static inline bool snapshot_has_pages(const struct snapshot *snapshot)
{
    return !snapshot->page && (snapshot->below || snapshot->attached);
}

/* Whether only checkpoints refer to it, and none of them is held. */
static inline bool snapshot_is_unused(const struct snapshot *snapshot)
{
    return snapshot->references > 0 && snapshot->references == snapshot->checkpoint_count &&
           snapshot->holds == 0;
}

/* Whether a caller has stored more with it than token ids. */
static inline bool snapshot_has_cargo(const struct snapshot *snapshot)
{
    return snapshot->attachments.count > 0 || snapshot_has_pages(snapshot);
}

/* One reference, no copy, and every position 0. `attachments` is copied, and may be NULL. If they
 * are pages, page_attach() must follow. */
struct snapshot *snapshot_create(struct cache *cache, struct model *model,
                                 const struct attachments *attachments, struct error *error);

/* The same for a page of `bytes`. It takes over `page`, which came from malloc(). */
struct snapshot *snapshot_create_page(struct cache *cache, struct model *model, struct page *page,
                                      size_t bytes, struct error *error);
struct snapshot *snapshot_retain(struct cache *cache, struct snapshot *snapshot);
void snapshot_release(struct cache *cache, struct snapshot *snapshot); /* takes NULL too */
void snapshot_reconsider(struct cache *cache, struct snapshot *snapshot);

/* Retains `below`, in place of the one before. */
void snapshot_set_below(struct cache *cache, struct snapshot *snapshot, struct snapshot *below);

/* Makes it and its pages the last to be moved down or evicted; or makes it the first to be moved
 * down. */
void snapshot_touch(struct cache *cache, struct snapshot *snapshot);
void snapshot_mark_cold(struct cache *cache, struct snapshot *snapshot);

/* Takes a place that holds its bytes; and gives one up, to the caller or to the tier. */
void snapshot_add_copy(struct cache *cache, struct snapshot *snapshot, struct place place);
struct place snapshot_take_copy(struct cache *cache, struct snapshot *snapshot, enum tier tier);
void snapshot_drop_copy(struct cache *cache, struct snapshot *snapshot, enum tier tier);

/* The same for a full file. One that is discarded may be no checkpoint's file any more. */
void snapshot_add_file(struct cache *cache, struct snapshot *snapshot, struct disk_file *file);
void snapshot_discard_file(struct cache *cache, struct disk_file *file, enum file_role role);
size_t snapshot_disk_bytes(const struct snapshot *snapshot); /* of all its full files */

bool snapshot_is_in(const struct snapshot *snapshot, enum tier tier);

/* The fastest tier that holds it, from `first` down. */
enum tier snapshot_tier(const struct snapshot *snapshot, enum tier first);

/* The slowest tier that it or one of its pages would have to come from. */
enum tier snapshot_slowest_tier(const struct snapshot *snapshot);

/* What keeping it takes, in any tier; and a bound on its file. */
struct room snapshot_room(const struct cache *cache, const struct snapshot *snapshot);
size_t snapshot_file_bytes(const struct snapshot *snapshot);

/* The claims of the pages that would go with it. */
struct room snapshot_own_pages_claim(const struct snapshot *snapshot);

/* What the ledger would gain if it and its pages were held; and if a sequence stood on it. */
struct room snapshot_holding_room(const struct cache *cache, const struct snapshot *snapshot);
struct room snapshot_standing_room(const struct cache *cache, const struct snapshot *snapshot);

static inline size_t snapshot_device_bytes(const struct snapshot *snapshot)
{
    return snapshot->page ? snapshot->bytes
                          : model_snapshot_device_bytes(snapshot->model, snapshot->bytes);
}

/* A state's slot, or all of a page. */
static inline size_t snapshot_bare_bytes(const struct snapshot *snapshot)
{
    return snapshot->page ? snapshot->bytes : snapshot->model->slot_bytes;
}

/* The bytes of the attachments that lie behind its slot. */
static inline size_t snapshot_inline_bytes(const struct snapshot *snapshot)
{
    return snapshot->bytes - snapshot_bare_bytes(snapshot);
}

/* The address of its fastest copy in memory; or NULL. */
char *snapshot_address(const struct cache *cache, const struct snapshot *snapshot);

static inline bool snapshot_is_lost(const struct snapshot *snapshot)
{
    return snapshot->broken ||
           (!snapshot->blank && snapshot_tier(snapshot, TIER_DEVICE) == TIER_NONE);
}

#endif

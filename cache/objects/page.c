#include "cache/objects/page.h"

#include <openssl/evp.h>
#include <stdlib.h>
#include <string.h>

enum {
    PAGING_HEADER_BYTES = 256 /* besides the layout */
};

/* Each part of a name comes behind its length, so no two lists of parts give the same bytes. */
static bool feed(EVP_MD_CTX *hash, const void *data, size_t bytes)
{
    const uint64_t length = bytes;
    return EVP_DigestUpdate(hash, &length, sizeof length) && EVP_DigestUpdate(hash, data, bytes);
}

static bool name_root(EVP_MD_CTX *hash, const struct model *model, const char *salt,
                      const struct paging *paging, struct page_name *name)
{
    const char *const texts[] = {model->tenant, model->name, model->revision, salt,
                                 paging->layout ? paging->layout : ""};
    const int64_t sizes[] = {paging->page_tokens, paging->token_bytes};
    bool fed = EVP_DigestInit_ex(hash, EVP_sha256(), NULL) && feed(hash, sizes, sizeof sizes);
    for (size_t i = 0; i < sizeof texts / sizeof *texts; i++)
        fed = fed && feed(hash, texts[i], strlen(texts[i]));
    return fed && EVP_DigestFinal_ex(hash, name->bytes, NULL);
}

/* Turns the name before into that of the page of the tokens from `start` to `end`. */
static bool name_next(EVP_MD_CTX *hash, const struct prompt *tokens, size_t start, size_t end,
                      struct page_name *name)
{
    bool fed = EVP_DigestInit_ex(hash, NULL, NULL) && feed(hash, name, sizeof *name) &&
               feed(hash, tokens->ids + start, (end - start) * sizeof *tokens->ids);
    const struct context context = tokens->context;
    for (size_t i = 0; i < context.count && context.spans[i].start < (int64_t)end; i++) {
        if (context.spans[i].end <= (int64_t)start)
            continue;
        const struct context_span cut = context_span_cut(context.spans[i], (int64_t)end);
        fed = fed && feed(hash, &cut, sizeof cut);
    }
    return fed && EVP_DigestFinal_ex(hash, name->bytes, NULL);
}

struct page_name *page_names(const struct model *model, const struct prompt *tokens,
                             const struct paging *paging, struct error *error)
{
    const size_t count = paging_count(paging, tokens->count);
    struct page_name *names = calloc(count + 1, sizeof *names);
    EVP_MD_CTX *hash = EVP_MD_CTX_new();
    struct page_name name;
    bool named = names && hash && name_root(hash, model, tokens->salt, paging, &name);
    for (size_t i = 0; named && i < count; i++) {
        named = name_next(hash, tokens, paging_start(paging, tokens->count, i),
                          paging_start(paging, tokens->count, i + 1), &name);
        names[i] = name;
    }
    EVP_MD_CTX_free(hash);
    if (named)
        return names;
    free(names);
    error_set(error, RECURD_NO_MEMORY, "no memory to name %zu pages", count);
    return NULL;
}

struct snapshot *page_create(struct cache *cache, struct model *model, const struct page_spec *spec,
                             struct error *error)
{
    const size_t id_bytes = spec->token_count * sizeof *spec->ids;
    struct page *page = malloc(sizeof *page + id_bytes);
    if (page)
        *page = (struct page){
            .name = spec->name, .parent = spec->parent, .token_count = spec->token_count};
    if (page && id_bytes > 0)
        memcpy(page->ids, spec->ids, id_bytes);
    return snapshot_create_page(cache, model, page, spec->bytes, error);
}

static uint64_t hash_of(const struct cache *cache, const struct page_name *name)
{
    uint64_t hash = 0;
    memcpy(&hash, name->bytes, sizeof hash);
    return hash & cache->prefixes.hash_mask;
}

struct snapshot *page_find(const struct cache *cache, const struct page_name *name)
{
    struct table_link *link = table_first(&cache->pages, hash_of(cache, name));
    for (; link; link = table_next(link)) {
        const struct page *page = TABLE_ENTRY(link, struct page, link);
        if (memcmp(&page->name, name, sizeof *name) == 0)
            return page->snapshot;
    }
    return NULL;
}

struct snapshot *page_publish(struct cache *cache, struct snapshot *page)
{
    struct snapshot *found = page_find(cache, &page->page->name);
    if (found)
        return found;
    table_add(&cache->pages, &page->page->link, hash_of(cache, &page->page->name));
    page->page->is_named = true;
    return page;
}

void page_forget_name(struct cache *cache, struct snapshot *page)
{
    if (page->page->is_named)
        table_remove(&cache->pages, &page->page->link);
    page->page->is_named = false;
}

void page_forget_names(struct cache *cache, const struct model *model)
{
    for (size_t i = 0; i < cache->pages.bucket_count; i++) {
        for (struct table_link *link = cache->pages.buckets[i], *next; link; link = next) {
            struct snapshot *page = TABLE_ENTRY(link, struct page, link)->snapshot;
            next = link->next;
            if (page->model == model)
                page_forget_name(cache, page);
        }
    }
}

/* A page that was lost may have been put again since. */
static struct snapshot *find_parent(const struct cache *cache, const struct snapshot *page)
{
    return page->below && !snapshot_is_lost(page->below) ? page->below
                                                         : page_find(cache, &page->page->parent);
}

/* The first pass changes nothing, so files whose names go in a circle do no harm. */
bool page_link(struct cache *cache, struct snapshot *last)
{
    const struct snapshot *first = last;
    for (size_t count = 1; first && page_name_is_set(&first->page->parent); count++)
        first = count < LIMIT_PAGES ? find_parent(cache, first) : NULL;
    if (!first || snapshot_is_lost(last))
        return false;
    for (struct snapshot *page = last; page != first; page = page->below)
        if (page->below != find_parent(cache, page))
            snapshot_set_below(cache, page, find_parent(cache, page));
    return true;
}

bool page_chain_fits(struct snapshot *last, const struct paging *paging, size_t tokens)
{
    size_t left = paging_count(paging, tokens);
    FOR_EACH_IN_CHAIN (page, last)
        if (left-- == 0 || page->bytes != paging_bytes(paging, tokens, left, 1) ||
            page->bytes != page->page->token_count * (size_t)paging->token_bytes)
            return false;
    return left == 0;
}

/* What a paging adds to the header of the state's file. */
static size_t page_header_bytes(const struct paging *paging)
{
    if (paging->page_tokens == 0)
        return 0;
    return PAGING_HEADER_BYTES + (paging->layout ? 2 * strlen(paging->layout) : 0);
}

recurd_status page_describe_state(struct snapshot *state, const struct paging *paging,
                                  const struct page_name *last, struct error *error)
{
    state->paging = *paging;
    state->last_page = *last;
    state->extra_bytes += page_header_bytes(paging);
    if (paging->layout && !(state->paging.layout = strdup(paging->layout)))
        return error_set(error, RECURD_NO_MEMORY, "no memory for the layout of the pages");
    return RECURD_OK;
}

recurd_status page_give(struct cache *cache, struct snapshot *state, const struct paging *paging,
                        struct snapshot *last, struct error *error)
{
    snapshot_set_below(cache, state, last);
    return page_describe_state(state, paging, &last->page->name, error);
}

recurd_status page_attach(struct cache *cache, struct snapshot *state, bool creates,
                          struct error *error)
{
    for (size_t i = 0; state->attached && i < state->attachments.count; i++) {
        const struct page_spec spec = {.name = state->attachments.pages[i],
                                       .bytes = state->attachments.entries[i].bytes};
        struct snapshot *found = page_find(cache, &spec.name);
        if (found && found->bytes == spec.bytes && !page_name_is_set(&found->page->parent))
            state->attached[i] = snapshot_retain(cache, found);
        else if (spec.bytes > 0 && !creates)
            return error_set(error, RECURD_NOT_FOUND, "the page of an attachment is missing");
        else if (spec.bytes > 0 &&
                 !(state->attached[i] = page_create(cache, state->model, &spec, error)))
            return error->status;
    }
    return RECURD_OK;
}

bool page_all_there(const struct snapshot *state)
{
    FOR_EACH_PAGE (page, state)
        if (snapshot_is_lost(page))
            return false;
    return true;
}

size_t page_total_bytes(const struct snapshot *state)
{
    size_t bytes = 0;
    FOR_EACH_PAGE (page, state)
        bytes += page->bytes;
    return bytes;
}

size_t page_unwritten_bytes(const struct snapshot *state)
{
    size_t bytes = 0;
    FOR_EACH_PAGE (page, state)
        bytes += page_is_written(page) ? 0 : snapshot_file_bytes(page);
    return bytes;
}

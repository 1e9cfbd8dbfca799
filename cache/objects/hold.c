#include "cache/objects/hold.h"

#include "cache/objects/ledger.h"
#include "protocol/base/size.h"

#include <stdlib.h>
#include <string.h>

static struct hold *create(struct cache *cache, struct model *model, size_t count,
                           struct error *error)
{
    struct hold *hold = calloc(1, sizeof *hold + count * sizeof(struct snapshot *));
    if (!hold) {
        error_set(error, RECURD_NO_MEMORY, "no memory for a hold");
        return NULL;
    }
    hold->references = 1;
    hold->model = model_retain(model);
    hold->count = count;
    cache->hold_count++;
    return hold;
}

static void keep(struct cache *cache, struct hold *hold, size_t index, struct snapshot *snapshot)
{
    snapshot->holds++;
    hold->held[index] = snapshot_retain(cache, snapshot);
}

struct hold *hold_hit(struct cache *cache, struct checkpoint *const *checkpoints, size_t count,
                      struct error *error)
{
    struct model *model = checkpoints[0]->snapshot->model;
    struct room wanted = {0};
    for (size_t i = 0; i < count; i++)
        ledger_add(&wanted, snapshot_holding_room(cache, checkpoints[i]->snapshot));
    if (ledger_check_stored(cache, model, wanted, (struct room){0}, error))
        return NULL;
    struct hold *hold = create(cache, model, count, error);
    for (size_t i = 0; hold && i < count; i++) {
        keep(cache, hold, i, checkpoints[i]->snapshot);
        snapshot_touch(cache, hold->held[i]);
    }
    return hold;
}

static struct page_spec spec_of(const struct hold *hold, size_t index)
{
    const size_t count = hold->tokens->count;
    const size_t start = paging_start(&hold->paging, count, index);
    struct page_spec spec = {.name = hold->names[index],
                             .ids = hold->tokens->ids + start,
                             .token_count = paging_start(&hold->paging, count, index + 1) - start,
                             .bytes = paging_bytes(&hold->paging, count, index, 1)};
    if (index > 0)
        spec.parent = hold->names[index - 1];
    return spec;
}

static struct room page_room(const struct cache *cache, const struct hold *hold, size_t index)
{
    const struct page_spec spec = spec_of(hold, index);
    return ledger_page_room(cache, spec.bytes, spec.token_count * sizeof *spec.ids);
}

/* The page's own claim takes the place of the hold's. */
static void keep_page(struct cache *cache, struct hold *hold, size_t index, struct snapshot *page)
{
    const struct room room = page_room(cache, hold, index);
    ledger_subtract(&hold->claim, room);
    ledger_subtract(&cache->ledger.promised, room);
    keep(cache, hold, index, page);
}

bool hold_has(struct cache *cache, struct hold *hold, size_t index)
{
    struct snapshot *found = index < hold->page_count && !hold->held[index]
                                 ? page_find(cache, &hold->names[index])
                                 : NULL;
    if (found)
        keep_page(cache, hold, index, found);
    return hold->held[index] != NULL;
}

static recurd_status reserve(struct cache *cache, struct hold *hold, struct error *error)
{
    const struct checkpoint *stored =
        checkpoint_find_orphan(cache, hold->model, hold->tokens, &hold->paging);
    if (cache->ledger.offered_token_bytes > cache->config.token_bytes)
        return error_set(error, RECURD_FULL,
                         "the token ids of all offers would take %s; release one, or raise "
                         "--host-buffer-memory",
                         size_text(cache->ledger.offered_token_bytes).text);
    struct room all = {0};
    struct room wanted = {0};
    for (size_t i = 0; i < hold->page_count; i++) {
        const struct snapshot *page = page_find(cache, &hold->names[i]);
        ledger_add(&all, page_room(cache, hold, i));
        if (!page || page->holds + page->asked_saves == 0)
            ledger_add(&wanted, page_room(cache, hold, i));
    }
    if (ledger_check_stored(cache, hold->model,
                            stored ? snapshot_holding_room(cache, stored->snapshot) : wanted,
                            (struct room){0}, error))
        return error->status;
    hold->claim = all;
    ledger_add(&cache->ledger.promised, all);
    for (size_t i = 0; i < hold->page_count; i++)
        hold_has(cache, hold, i);
    if (stored)
        keep(cache, hold, hold->page_count, stored->snapshot);
    return RECURD_OK;
}

struct hold *hold_offer(struct cache *cache, struct model *model, struct prompt *tokens,
                        const struct paging *paging, struct page_name *names, struct error *error)
{
    const size_t page_count = paging_count(paging, tokens->count);
    struct hold *hold = create(cache, model, page_count + 1, error);
    if (!hold) {
        free(names);
        return NULL;
    }
    hold->tokens = prompt_retain(tokens);
    hold->paging = *paging;
    hold->names = names;
    hold->page_count = page_count;
    cache->ledger.offered_token_bytes += tokens->count * sizeof *tokens->ids;
    if (paging->layout && !(hold->paging.layout = strdup(paging->layout)))
        error_set(error, RECURD_NO_MEMORY, "no memory for a hold");
    else if (reserve(cache, hold, error) == RECURD_OK)
        return hold;
    hold_release(cache, hold);
    return NULL;
}

void hold_release(struct cache *cache, struct hold *hold)
{
    if (!hold || --hold->references > 0)
        return;
    for (size_t i = 0; i < hold->count; i++) {
        if (hold->held[i])
            hold->held[i]->holds--;
        snapshot_release(cache, hold->held[i]);
    }
    ledger_subtract(&cache->ledger.promised, hold->claim);
    cache->ledger.offered_token_bytes -= hold->tokens ? hold->tokens->count * sizeof(int32_t) : 0;
    cache->hold_count--;
    prompt_release(hold->tokens);
    model_release(hold->model);
    free((void *)hold->paging.layout);
    free(hold->names);
    free(hold);
}

size_t hold_leading_pages(const struct hold *hold)
{
    size_t count = 0;
    while (count < hold->page_count && hold->held[count])
        count++;
    return count;
}

struct snapshot *hold_create_part(struct cache *cache, const struct hold *hold, size_t index,
                                  struct error *error)
{
    if (index < hold->page_count) {
        const struct page_spec spec = spec_of(hold, index);
        return page_create(cache, hold->model, &spec, error);
    }
    struct snapshot *state = snapshot_create(cache, hold->model, NULL, error);
    if (!state)
        return NULL;
    state->was_put = true;
    for (int32_t layer = 0; layer < hold->model->layer_count; layer++)
        state->positions[layer] = (int64_t)hold->tokens->count;
    if (index == 0 || !page_describe_state(state, &hold->paging, &hold->names[index - 1], error))
        return state;
    snapshot_release(cache, state);
    return NULL;
}

void hold_add(struct cache *cache, struct hold *hold, size_t index, struct snapshot *part)
{
    if (hold->held[index])
        return;
    if (part->page)
        keep_page(cache, hold, index, page_publish(cache, part));
    else
        keep(cache, hold, index, part);
}

recurd_status hold_link_pages(struct cache *cache, const struct hold *hold, struct error *error)
{
    if (hold_leading_pages(hold) < hold->page_count)
        return error_set(error, RECURD_INVALID, "page %zu of %zu has not been put",
                         hold_leading_pages(hold), hold->page_count);
    struct snapshot *last = hold_last_page(hold);
    if (last &&
        (!page_link(cache, last) || !page_chain_fits(last, &hold->paging, hold->tokens->count)))
        return error_set(error, RECURD_DAMAGED,
                         "one of the pages was damaged or erased meanwhile; offer them again");
    return RECURD_OK;
}

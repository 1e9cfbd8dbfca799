/*
 * models; and list and prefixes, a page at a time. If a page has leased sequences, their positions
 * are first read from the device, and a failure to read them fails the request.
 */
#include "cache/cache.h"
#include "protocol/base/limits.h"
#include "server/request/work.h"

#include <string.h>

enum {
    MOST_SCANS = 4096 /* for one page, so that a filter which few match holds up no step */
};

static recurd_status read_filter(struct request *request, struct cache_filter *filter)
{
    const struct list_request *list = request->body;
    *filter = (struct cache_filter){request->tenant, list->model, list->salt, list->id_prefix};
    return list->model ? cache_find_model(request->services->cache, request->tenant, list->model,
                                          &(struct model *){NULL}, &request->error)
                       : RECURD_OK;
}

/* Enough to read a slot with no ticket, and to tell afterwards whether the same lease lasts. */
struct reading {
    struct slot slot;
    int32_t number;
    uint64_t epoch;
    int64_t changes;
    int32_t layers;
};

struct list_page {
    struct list_entry entries[LIMIT_LIST_PAGE];
    struct list_reply reply;
    struct reading readings[LIMIT_LIST_PAGE];
    size_t reading_count;
    size_t layer_count;                /* over all readings */
    struct advance_progress *progress; /* likewise */
};

static recurd_status fill_page(struct request *request)
{
    const struct list_request *list = request->body;
    struct cache *cache = request->services->cache;
    struct list_page *page = request->state;
    struct cache_filter filter;
    if (read_filter(request, &filter))
        return request->error.status;

    size_t count = 0;
    int64_t cursor = list->cursor;
    page->reading_count = 0;
    page->layer_count = 0;
    const struct sequence *sequence = NULL;
    for (int scans = 0; scans < MOST_SCANS && count < LIMIT_LIST_PAGE; scans++) {
        sequence = cache_next(cache, &cursor);
        if (!sequence)
            break;
        if (!cache_filter_has_sequence(&filter, sequence))
            continue;
        page->entries[count++] = cache_summary(cache, sequence);
        if (sequence->lease.phase != LEASE_HELD)
            continue;
        const int32_t layers = sequence->model->layer_count;
        page->readings[page->reading_count++] = (struct reading){
            sequence->slot, sequence->number, sequence->epoch, sequence->layers[0].changes, layers};
        page->layer_count += (size_t)layers;
    }
    page->reply = (struct list_reply){{page->entries, count, NULL}, {sequence != NULL, cursor}};
    return RECURD_OK;
}

static recurd_status read_slots(struct request *request)
{
    struct list_page *page = request->state;
    struct error *error = &request->error;
    page->progress = request_array(request, page->layer_count, sizeof *page->progress);
    if (!page->progress)
        return error->status;
    struct advance_progress *progress = page->progress;
    for (size_t i = 0; i < page->reading_count; progress += page->readings[i++].layers)
        if (transfer_read_progress(work_transfer(request), &page->readings[i].slot,
                                   page->readings[i].layers, progress, error))
            return error->status;
    return RECURD_OK;
}

static void observe(struct cache *cache, const struct list_page *page)
{
    const struct advance_progress *progress = page->progress;
    for (size_t i = 0; i < page->reading_count; progress += page->readings[i++].layers) {
        const struct reading *reading = &page->readings[i];
        struct sequence *sequence = cache->by_number[reading->number];
        if (sequence && sequence->epoch == reading->epoch && sequence->lease.phase == LEASE_HELD &&
            sequence->layers[0].changes == reading->changes)
            lease_observe(sequence, progress);
    }
}

/* Sequences may have come and gone meanwhile, so the page is filled anew. */
static void finish_list(struct request *request)
{
    const struct list_page *page = request->state;
    if (request->error.status == RECURD_OK) {
        observe(request->services->cache, page);
        fill_page(request);
    }
    request_conclude(request, &page->reply);
}

static recurd_status accept_list(struct request *request)
{
    const struct list_page *page = request_allocate(request, sizeof *page);
    if (!page || fill_page(request))
        return request->error.status;
    if (page->reading_count == 0)
        return request_answer(request, &page->reply);
    return work_in_turn(request, (struct cache_task){0}, read_slots, finish_list);
}

static recurd_status accept_prefixes(struct request *request)
{
    const struct cache *cache = request->services->cache;
    struct cache_filter filter;
    struct shared_prefix *entries = request_allocate(request, LIMIT_LIST_PAGE * sizeof *entries);
    if (!entries || read_filter(request, &filter))
        return request->error.status;
    int64_t cursor = ((const struct list_request *)request->body)->cursor;
    size_t count = 0;
    int scans = 0;
    do {
        struct checkpoint *prefixes[CACHE_MOST_NEXT_PREFIXES];
        const size_t found = cache_next_prefixes(cache, &cursor, prefixes);
        for (size_t i = 0; i < found; i++)
            if (cache_filter_has_prefix(&filter, prefixes[i]))
                entries[count++] = cache_prefix_summary(cache, prefixes[i]);
    } while (cursor != 0 && count + CACHE_MOST_NEXT_PREFIXES <= LIMIT_LIST_PAGE &&
             ++scans < MOST_SCANS);
    return request_answer(request,
                          &(struct prefixes_reply){{entries, count}, {cursor != 0, cursor}});
}

static recurd_status accept_models(struct request *request)
{
    const struct cache *cache = request->services->cache;
    struct model_entry *entries =
        request_allocate(request, ((size_t)cache->model_count + 1) * sizeof *entries);
    if (!entries)
        return request->error.status;
    size_t count = 0;
    const struct model *model = NULL;
    LIST_FOREACH (model, &cache->models, link)
        if (strcmp(model->tenant, request->tenant) == 0)
            entries[count++] = (struct model_entry){model->name,        model->revision,
                                                    model->layer_count, (int64_t)model->slot_bytes,
                                                    model->sequences,   model->deterministic};
    return request_answer(request, &(struct models_reply){{entries, count}});
}

const struct handler handle_list = {.accept = accept_list};
const struct handler handle_prefixes = {.accept = accept_prefixes};
const struct handler handle_models = {.accept = accept_models};

#include "cache/remote/download.h"

#include "cache/engine/evict.h"
#include "cache/objects/ledger.h"
#include "cache/objects/page.h"
#include "cache/ops/import_file.h"
#include "protocol/base/size.h"

#include <stdlib.h>
#include <string.h>

recurd_status download_start(struct cache_op *op, struct thread_call call)
{
    op->file = state_dir_add(&op->cache->state_dir, 0, FILE_SCRATCH, 0, &op->error);
    if (!op->file || exchange_open_file(op, op->file, true))
        return op->error.status;
    return cache_op_call(op, call);
}

static size_t lacking_bytes(const struct exchange_state *self)
{
    size_t bytes = 0;
    for (size_t i = 0; i < self->state.page_count; i++)
        if (!self->arriving[i].page)
            bytes += size_round_up((size_t)self->state.pages[i].bytes, IO_ALIGNMENT);
    return bytes;
}

static recurd_status find_pages(struct cache_op *op)
{
    struct exchange_state *self = exchange_of(op);
    self->arriving = calloc(self->state.page_count + 1, sizeof *self->arriving);
    if (!self->arriving)
        return error_set(&op->error, RECURD_NO_MEMORY, "no memory for a list of pages");
    for (size_t i = 0; i < self->state.page_count; i++) {
        struct page_name name;
        if (!page_name_parse(self->state.pages[i].name, &name))
            return error_set(&op->error, RECURD_DAMAGED, "the store lists a page without a name");
        struct snapshot *page = page_find(op->cache, &name);
        self->arriving[i].page = page ? snapshot_retain(op->cache, page) : NULL;
    }
    return RECURD_OK;
}

/* A sequence's pages will be part of a save. A prefix's may take only the room of other prefixes.
 */
static recurd_status reserve_room(struct cache_op *op)
{
    struct cache *cache = op->cache;
    const bool is_prefix = exchange_of(op)->prompt != NULL;
    const size_t bytes = lacking_bytes(exchange_of(op));
    if (bytes == 0)
        return RECURD_OK;
    ledger_measure_disk(cache);
    if (!is_prefix && ledger_check(cache, op->model, (struct room){.disk_bytes = bytes},
                                   (struct room){0}, &op->error))
        return op->error.status;
    return evict_reserve_disk(op, bytes, ledger_disk_limit(cache), NULL,
                              is_prefix ? EFFORT_EVICT : EFFORT_PROMISED)
               ? RECURD_OK
               : ledger_refuse_file(cache, bytes, &op->error);
}

/* A page that has gone is no sign that the sequence has, so it must not pass for that. */
static recurd_status fetch_pages(struct cache_op *op, struct error *error)
{
    const struct exchange_state *self = exchange_of(op);
    const recurd_status status = self->io->fetch_pages(self->io->store, &self->state, error);
    if (status != RECURD_NOT_FOUND)
        return status;
    error->status = RECURD_STORAGE;
    return error_wrap(error, "a page has gone, perhaps since another daemon took it over");
}

static void after_fetching(struct cache_op *op)
{
    op->cache->state_dir.unwritten_bytes -= lacking_bytes(exchange_of(op));
}

static recurd_status start_fetching(struct cache_op *op)
{
    struct exchange_state *self = exchange_of(op);
    struct state_dir *state_dir = &op->cache->state_dir;
    const size_t bytes = lacking_bytes(self);
    const recurd_status status = bytes > 0 ? evict_await_disk(op) : RECURD_OK;
    if (status || bytes == 0)
        return status;
    cache_op_release_room(op);
    for (size_t i = 0; i < self->state.page_count; i++) {
        struct store_page *listed = &self->state.pages[i];
        struct arriving_page *each = &self->arriving[i];
        if (each->page)
            continue;
        each->file = state_dir_add(state_dir, 0, FILE_SCRATCH, (size_t)listed->bytes, &op->error);
        if (!each->file)
            return op->error.status;
        memcpy(listed->file, state_dir_file_name(each->file->number, FILE_SCRATCH).text,
               sizeof listed->file);
    }
    state_dir->unwritten_bytes += bytes;
    return cache_op_call(op, (struct thread_call){IO_THREAD_FETCH, fetch_pages, after_fetching});
}

static recurd_status read_header(struct cache_op *op, struct error *error)
{
    struct exchange_state *self = exchange_of(op);
    return stored_read_scratch(op->cache, self->arriving[self->arrived].file->number, &self->header,
                               error);
}

static void adopt(struct cache_op *op)
{
    struct exchange_state *self = exchange_of(op);
    struct arriving_page *next = &self->arriving[self->arrived];
    const char *name = self->state.pages[self->arrived].name;
    if (op->error.status)
        return;
    next->file->synced = true;
    if (op->model->undefined)
        error_set(&op->error, RECURD_NOT_FOUND, "its model has been undefined");
    else if (strcmp(page_name_text(&self->header.state.name).text, name) != 0)
        error_set(&op->error, RECURD_DAMAGED, "the store's page %s holds something else", name);
    else
        next->page = stored_adopt_page(op->cache, op->model, &self->header, next->file, &op->error);
    next->file = next->page ? NULL : next->file;
    stored_close(&self->header);
}

static recurd_status adopt_pages(struct cache_op *op)
{
    struct exchange_state *self = exchange_of(op);
    while (self->arrived < self->state.page_count && self->arriving[self->arrived].page)
        self->arrived++;
    if (self->arrived == self->state.page_count)
        return RECURD_OK;
    cache_op_call(op, (struct thread_call){IO_THREAD_DISK, read_header, adopt});
    return CACHE_WAIT;
}

static void on_imported(void *context, const struct cache_result *result)
{
    struct cache_op *op = context;
    struct cache_counters *counters = &op->cache->counters;
    cache_op_resume(op, result);
    op->result.found_in_store = !result->failure;
    *(exchange_of(op)->prompt ? &counters->store_prefix_hits : &counters->store_takeovers) +=
        !result->failure;
}

static recurd_status import(struct cache_op *op)
{
    const struct exchange_state *self = exchange_of(op);
    if (import_file_start(op->cache, op->model, self->prompt ? NULL : self->id, op->file,
                          &(struct cache_args){on_imported, op}, &op->error))
        return op->error.status;
    op->file = NULL;
    return cache_op_await_child(op, RECURD_OK);
}

recurd_status download_finish(struct cache_op *op)
{
    static cache_op_step_fn *const steps[] = {find_pages,  reserve_room, start_fetching,
                                              adopt_pages, import,       NULL};
    return cache_op_turn_to(op, steps);
}

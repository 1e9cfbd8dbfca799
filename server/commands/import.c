/*
 * import: libuv's pool checks the file and makes a snapshot of it, which the cache then takes in,
 * after any pages. A file that is damaged, not finite or of another model is refused before any
 * sequence changes.
 */
#include "server/commands/cache_request.h"
#include "server/request/parcels.h"
#include "server/request/work.h"

#include <stdlib.h>
#include <string.h>

struct importing {
    size_t length; /* of the request's payload */
    struct state_file file;
    struct page_name *names; /* of its pages, if any; the payload then stays until they are put */
    struct cache_args args;
};

static recurd_status take_tokens(struct request *request, struct error *error)
{
    struct importing *self = request->state;
    const struct state_file *file = &self->file;
    const struct safetensors_entry *entry = state_file_tokens(file);
    if (!entry || entry->bytes == 0)
        return RECURD_OK;
    const size_t count = entry->bytes / sizeof(int32_t);
    for (size_t layer = 0; layer < file->layer_count; layer++)
        if (file->positions[layer] != (int64_t)count)
            return error_set(error, RECURD_INVALID,
                             "it has %zu token ids, but layer %zu is at position %lld", count,
                             layer, (long long)file->positions[layer]);
    const struct safetensors_entry *spans = state_file_context(file);
    const struct context context = {spans ? spans->data : NULL,
                                    spans ? spans->bytes / sizeof(struct context_span) : 0};
    self->args.tokens = request->tokens =
        prompt_create_in(context, entry->data, count, file->salt, error);
    return self->args.tokens ? RECURD_OK : error->status;
}

static recurd_status name_pages(struct request *request, struct error *error)
{
    struct importing *self = request->state;
    const struct paging *paging = &self->file.paging;
    const struct safetensors_entry *pages = state_file_pages(&self->file);
    const struct prompt *tokens = self->args.tokens;
    if (page_name_is_set(&self->file.below) || self->file.attachment_pages)
        return error_set(error, RECURD_INVALID,
                         "its pages lie in other files of its state directory; start a daemon on a "
                         "copy of that, and export the sequence");
    if (paging->page_tokens == 0)
        return RECURD_OK;
    if (!tokens || !pages ||
        pages->bytes != paging_bytes(paging, tokens->count, 0, paging_count(paging, tokens->count)))
        return error_set(error, RECURD_DAMAGED, "its pages do not fit its token ids");
    self->names = page_names(request->model, tokens, paging, error);
    return self->names ? RECURD_OK : error->status;
}

static recurd_status make_snapshot(struct request *request, const struct state_slot *slot,
                                   struct error *error)
{
    struct importing *self = request->state;
    const struct model *model = request->model;
    const struct attachments *attached = &self->args.attachments;
    if (state_file_parse(request->payload, self->length, &self->file, error) ||
        state_file_check_slot(&self->file, slot, error) || take_tokens(request, error) ||
        name_pages(request, error) ||
        attachments_of_file(&self->file, &self->args.attachments, error))
        return error->status;
    char *snapshot = malloc(model->slot_bytes + attached->bytes);
    if (!snapshot)
        return error_set(error, RECURD_NO_MEMORY, "no memory for the state");
    self->args.data = snapshot;
    self->args.positions = self->file.positions;
    if (state_file_make_snapshot(&self->file, slot, snapshot, error))
        return error->status;
    for (int32_t layer = 0; layer < model->layer_count; layer++)
        memcpy(snapshot + model->layers[layer].progress_offset,
               &(struct advance_progress){self->file.positions[layer]},
               sizeof(struct advance_progress));
    for (const struct safetensors_entry *entry = attached->entries;
         entry < attached->entries + attached->count; entry++)
        memcpy(snapshot + model->slot_bytes + entry->offset, entry->data, entry->bytes);
    return RECURD_OK;
}

static recurd_status read_file(struct request *request)
{
    const struct importing *self = request->state;
    struct error *error = &request->error;
    struct state_slot slot;
    const bool failed = model_describe_slot(request->model, NULL, NULL, &slot, error) ||
                        make_snapshot(request, &slot, error);
    free((void *)slot.layers);
    if (!self->names) {
        free(request->payload);
        request->payload = NULL;
    }
    return failed ? error_wrap(error, "cannot import the file") : RECURD_OK;
}

/* Much may have happened while the file was read, so the id is looked at again. */
static recurd_status start(struct request *request)
{
    const struct import_request *body = request->body;
    struct importing *self = request->state;
    struct cache *cache = request->services->cache;
    const bool created = body->replaces == 0;
    struct sequence *sequence = cache_request_repeated(request, body->id);
    if (sequence)
        return cache_request_answer_again(request, sequence);
    if (cache_request_find_replaced(request, request->model, body->id, body->replaces, &sequence) ||
        request_issue_receipt(request) ||
        (created && cache_create(cache, request->model, body->id, &sequence, &request->error)) ||
        cache_import(cache, sequence, created, &self->args, &request->error))
        return request->error.status;
    return cache_request_keep_receipt(request, sequence);
}

static void on_pages_put(void *context, const struct cache_result *result)
{
    struct request *request = cache_request_note(context, result);
    if (request->error.status || start(request))
        request_refuse(request);
}

static recurd_status put_pages(struct request *request)
{
    struct importing *self = request->state;
    struct cache *cache = request->services->cache;
    struct hold *hold = self->args.hold = request->hold = hold_offer(
        cache, request->model, self->args.tokens, &self->file.paging, self->names, &request->error);
    self->names = NULL;
    if (!hold)
        return request->error.status;
    const struct cache_part all = {false, 0, hold->page_count,
                                   (char *)state_file_pages(&self->file)->data};
    return cache_put_part(cache, &all, &(struct cache_args){on_pages_put, request, .hold = hold},
                          &request->error);
}

static void on_file_read(struct request *request)
{
    const struct importing *self = request->state;
    if (request->error.status || (self->names ? put_pages(request) : start(request)))
        request_refuse(request);
}

static bool fetch(struct request *request)
{
    const struct import_request *body = request->body;
    return cache_request_consult_store(request, (struct store_query){STORE_FOR_BRANCH, body->id},
                                       NULL);
}

static recurd_status accept_import(struct request *request)
{
    const struct import_request *body = request->body;
    struct sequence *sequence = cache_request_repeated(request, body->id);
    if (sequence)
        return cache_request_answer_again(request, sequence);
    struct importing *self = request_allocate(request, sizeof *self);
    if (!self || cache_request_enter_model(request, body->model, body->revision) ||
        cache_request_find_replaced(request, request->model, body->id, body->replaces, &sequence) ||
        parcels_take(request, &body->file, &request->payload, &self->length))
        return request->error.status;
    self->args = (struct cache_args){cache_request_answer_epoch, request};
    work_in_pool(request, read_file, on_file_read);
    return RECURD_OK;
}

static void release(struct request *request)
{
    struct importing *self = request->state;
    free(self->names);
    free((void *)self->args.attachments.entries);
    free((void *)self->args.data);
    state_file_close(&self->file);
}

const struct handler handle_import = {
    .fetch = fetch, .accept = accept_import, .release = release, .changes_state = true};

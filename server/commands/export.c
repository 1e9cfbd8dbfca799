/*
 * export: the cache copies the state out, and libuv's pool makes the file. It fails if the sequence
 * is not whole, or if the state does not fit the type that was asked for.
 */
#include "protocol/base/dtype.h"
#include "protocol/base/limits.h"
#include "server/commands/cache_request.h"
#include "server/request/parcels.h"
#include "server/request/work.h"

#include <stdlib.h>

struct exporting {
    recurd_dtype dtype;
    int64_t position;
    void *state; /* the slot, and then the attachments */
    char *pages; /* may be NULL */

    /* Each has a reference, or is NULL. */
    struct model *model;
    struct snapshot *snapshot;

    void *file;
    size_t file_bytes;
};

static recurd_status make_file(struct request *request)
{
    const struct export_request *body = request->body;
    struct exporting *self = request->state;
    const size_t count = self->snapshot ? self->snapshot->attachments.count : 0;
    struct safetensors_entry *entries = request_array(request, count + 1, sizeof *entries);
    if (!entries)
        return request->error.status;
    int64_t positions[LIMIT_LAYERS];
    for (int32_t layer = 0; layer < self->model->layer_count; layer++)
        positions[layer] = self->position;
    for (size_t i = 0; i < count; i++) {
        entries[i] = self->snapshot->attachments.entries[i];
        entries[i].data = (const char *)self->state + self->model->slot_bytes + entries[i].offset;
    }
    struct state_contents contents = {.snapshot = self->state,
                                      .id = body->sequence.id,
                                      .attachments = entries,
                                      .attachment_count = count};
    prompt_describe(request->tokens, &contents);
    if (self->snapshot && self->pages) {
        contents.paging = self->snapshot->paging;
        contents.pages = self->pages;
        contents.page_bytes = contents.token_count * (size_t)contents.paging.token_bytes;
    }
    const bool failed =
        model_describe_slot(self->model, positions, NULL, &contents.slot, &request->error) ||
        state_file_export(&contents, body->state_v_first, body->dtype ? &self->dtype : NULL,
                          &self->file, &self->file_bytes, &request->error);
    free((void *)contents.slot.layers);
    free(self->state);
    free(self->pages);
    self->state = self->pages = NULL;
    return failed ? request->error.status : RECURD_OK;
}

static void on_file_made(struct request *request)
{
    const struct exporting *self = request->state;
    struct export_reply reply = {self->position};
    if (request->error.status == RECURD_OK)
        parcels_give(request, self->file, self->file_bytes, &reply.file);
    request_conclude(request, &reply);
}

static void on_all_read(void *context, const struct cache_result *result)
{
    struct request *request = cache_request_note(context, result);
    if (result->failure)
        request_refuse(request);
    else
        work_in_pool(request, make_file, on_file_made);
}

static recurd_status read_pages(struct request *request)
{
    struct exporting *self = request->state;
    const struct paging *paging = &self->snapshot->paging;
    self->pages = malloc(request->tokens->count * (size_t)paging->token_bytes);
    if (!self->pages)
        return error_set(&request->error, RECURD_NO_MEMORY, "no memory for the pages");
    const struct cache_part all = {false, 0, paging_count(paging, request->tokens->count),
                                   self->pages};
    return cache_get_part(request->services->cache, self->snapshot, &all,
                          &(struct cache_args){on_all_read, request}, &request->error);
}

static void on_read(void *context, const struct cache_result *result)
{
    struct request *request = cache_request_note(context, result);
    struct exporting *self = request->state;
    const struct checkpoint *checkpoint = result->checkpoint;
    if (result->failure) {
        request_refuse(request);
        return;
    }
    self->position = result->position;
    self->state = result->data;
    self->model = model_retain(result->sequence->model);
    if (checkpoint) {
        self->snapshot = snapshot_retain(request->services->cache, checkpoint->snapshot);
        request->tokens = prompt_retain(checkpoint->tokens);
    }
    if (!request->tokens || !self->snapshot->below)
        on_all_read(request, result);
    else if (read_pages(request))
        request_refuse(request);
}

static recurd_status accept_export(struct request *request)
{
    const struct export_request *body = request->body;
    struct exporting *self = request_allocate(request, sizeof *self);
    struct sequence *sequence = NULL;
    if (!self || cache_request_find_claimed(request, &body->sequence, body->tether, &sequence))
        return request->error.status;
    if (body->dtype && !dtype_parse(body->dtype, &self->dtype))
        return error_set(&request->error, RECURD_INVALID,
                         "the type \"%.64s\" is not fp32, fp16 or bf16", body->dtype);
    return cache_read_state(request->services->cache, sequence,
                            &(struct cache_args){on_read, request, body->at}, &request->error);
}

static void release(struct request *request)
{
    const struct exporting *self = request->state;
    free(self->state);
    free(self->pages);
    snapshot_release(request->services->cache, self->snapshot);
    model_release(self->model);
}

const struct handler handle_export = {.accept = accept_export, .release = release};

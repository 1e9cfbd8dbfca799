#include "cache/disk/stored.h"

#include "cache/cache.h"
#include "cache/objects/page.h"

#include <stdlib.h>
#include <string.h>

static recurd_status read_tensor(const struct disk_reader *file, const struct state_file *state,
                                 const struct safetensors_entry *entry, void **data,
                                 struct error *error)
{
    if (disk_read(file, state->header_bytes + entry->offset, entry->bytes, data, error))
        return error->status;
    return state_file_verify(state, entry, *data, error);
}

static recurd_status read_context(const struct disk_reader *file, struct stored *stored,
                                  struct error *error)
{
    const struct safetensors_entry *entry = state_file_context(&stored->state);
    void *spans = NULL;
    if (!entry)
        return RECURD_OK;
    const recurd_status status = read_tensor(file, &stored->state, entry, &spans, error);
    stored->context = (struct context){spans, entry->bytes / sizeof(struct context_span)};
    return status;
}

static recurd_status read_tokens(const struct disk_reader *file, struct stored *stored,
                                 struct error *error)
{
    const struct safetensors_entry *entry = state_file_tokens(&stored->state);
    void *ids = NULL;
    if (entry && read_tensor(file, &stored->state, entry, &ids, error) == RECURD_OK)
        stored->tokens = prompt_create_in(stored->context, ids, entry->bytes / sizeof(int32_t),
                                          stored->state.salt, error);
    free(ids);
    return entry && !stored->tokens ? error->status : RECURD_OK;
}

static recurd_status read_drafts(const struct disk_reader *file, struct stored *stored,
                                 struct error *error)
{
    const struct state_file *state = &stored->state;
    for (size_t layer = 0; layer < state->layer_count; layer++) {
        if (state->drafted[layer] == 0)
            continue;
        if (!stored->drafts)
            stored->drafts = calloc(state->layer_count, sizeof *stored->drafts);
        if (!stored->drafts)
            return error_set(error, RECURD_NO_MEMORY, "no memory for drafts");
        const struct safetensors_entry *entry = state_file_draft(state, layer);
        void *data = NULL;
        const recurd_status status = read_tensor(file, state, entry, &data, error);
        stored->drafts[layer] = (struct state_draft){state->drafted[layer], data, entry->bytes};
        if (status)
            return status;
    }
    return RECURD_OK;
}

recurd_status stored_read(const struct disk_reader *file, struct stored *stored,
                          struct error *error)
{
    *stored = (struct stored){file->bytes};
    if (disk_read_header(file, &stored->state, error) || read_context(file, stored, error) ||
        read_tokens(file, stored, error))
        return error->status;
    return read_drafts(file, stored, error);
}

recurd_status stored_read_scratch(const struct cache *cache, uint64_t number, struct stored *stored,
                                  struct error *error)
{
    struct disk_reader file;
    if (disk_open(cache, state_dir_file_name(number, FILE_SCRATCH), &file, error))
        return error->status;
    const recurd_status status = stored_read(&file, stored, error);
    disk_close(&file);
    return status;
}

void stored_close(struct stored *stored)
{
    for (size_t layer = 0; stored->drafts && layer < stored->state.layer_count; layer++)
        free((void *)stored->drafts[layer].data);
    free(stored->drafts);
    free((void *)stored->context.spans);
    prompt_release(stored->tokens);
    state_file_close(&stored->state);
    *stored = (struct stored){0};
}

const char *stored_tenant(const struct stored *stored)
{
    const char *tenant = safetensors_metadata(&stored->state.tensors, NOTE_TENANT);
    return tenant ? tenant : "";
}

static recurd_status find_pages(struct cache *cache, struct snapshot *snapshot,
                                const struct state_file *state, struct error *error)
{
    struct snapshot *last = page_find(cache, &state->below);
    if (!last || !page_link(cache, last))
        return error_set(error, RECURD_NOT_FOUND, "one of its pages is missing");
    if (!page_chain_fits(last, &state->paging, (size_t)state_file_position(state)))
        return error_set(error, RECURD_DAMAGED, "its pages are not cut as its header says");
    return page_give(cache, snapshot, &state->paging, last, error);
}

static struct snapshot *describe_snapshot(struct cache *cache, struct model *model,
                                          const struct state_file *state, struct error *error)
{
    struct attachments attachments;
    if (attachments_of_file(state, &attachments, error))
        return NULL;
    struct snapshot *snapshot = snapshot_create(cache, model, &attachments, error);
    free((void *)attachments.entries);
    if (!snapshot || page_attach(cache, snapshot, false, error) ||
        (state->paging.page_tokens > 0 && find_pages(cache, snapshot, state, error))) {
        snapshot_release(cache, snapshot);
        return NULL;
    }
    for (int32_t layer = 0; layer < model->layer_count; layer++)
        snapshot->positions[layer] = state->positions[layer];
    snapshot->unverified = true;
    snapshot->was_put = !state->id;
    return snapshot;
}

static recurd_status gather_tokens(struct stored *stored, const struct snapshot *snapshot,
                                   struct error *error)
{
    if (!snapshot->below)
        return error_set(error, RECURD_DAMAGED, "its token ids lie in pages that it does not have");
    size_t count = 0;
    FOR_EACH_IN_CHAIN (page, snapshot->below)
        count += page->page->token_count;
    int32_t *ids = malloc((count + 1) * sizeof *ids);
    if (!ids)
        return error_set(error, RECURD_NO_MEMORY, "no memory for %zu token ids", count);
    int32_t *end = ids + count;
    FOR_EACH_IN_CHAIN (page, snapshot->below) {
        end -= page->page->token_count;
        memcpy(end, page->page->ids, page->page->token_count * sizeof *ids);
    }
    prompt_release(stored->tokens);
    stored->tokens = prompt_create_in(stored->context, ids, count, stored->state.salt, error);
    free(ids);
    return stored->tokens ? RECURD_OK : error->status;
}

static struct checkpoint *describe_checkpoint(struct cache *cache, struct stored *stored,
                                              struct snapshot *snapshot, struct error *error)
{
    const struct model *model = snapshot->model;
    struct sequence *owner = NULL;
    struct error absent;
    if (stored->state.tokens_are_paged && gather_tokens(stored, snapshot, error))
        return NULL;
    if (stored->state.id)
        cache_find(cache, model->tenant, stored->state.id, &owner, &absent);
    struct prompt *tokens = stored->state.id
                                ? checkpoint_share_tokens(owner, stored->tokens)
                                : checkpoint_share_orphan_tokens(cache, model, stored->tokens);
    struct checkpoint *made = checkpoint_create(cache, snapshot, tokens, error);
    prompt_release(tokens);
    return made;
}

struct checkpoint *stored_describe(struct cache *cache, struct model *model, struct stored *stored,
                                   struct snapshot *base, struct error *error)
{
    if (!base && disk_check_model(&stored->state, model, error))
        return NULL;
    if (base && (base->model != model || stored->state.layer_count != (size_t)model->layer_count)) {
        error_set(error, RECURD_DAMAGED, "the file that it links to is of another model");
        return NULL;
    }
    struct snapshot *snapshot = base ? snapshot_retain(cache, base)
                                     : describe_snapshot(cache, model, &stored->state, error);
    struct checkpoint *made = snapshot ? describe_checkpoint(cache, stored, snapshot, error) : NULL;
    if (made)
        made->shared = disk_note(&stored->state, NOTE_SHARED) != 0;
    snapshot_release(cache, snapshot);
    if (made && stored->drafts) {
        made->drafts = stored->drafts;
        made->whole = false;
        stored->drafts = NULL;
    }
    return made;
}

void stored_attach(struct cache *cache, const struct stored *stored, struct checkpoint *checkpoint,
                   struct disk_file *disk_file)
{
    disk_file->serial = checkpoint->serial = disk_note(&stored->state, NOTE_SERIAL);
    disk_file->edition = checkpoint->edition = disk_note(&stored->state, NOTE_EDITION);
    if (disk_file->edition > cache->latest_serial)
        cache->latest_serial = disk_file->edition;
    if (!stored->state.base)
        snapshot_add_file(cache, checkpoint->snapshot, disk_file);
}

struct snapshot *stored_adopt_page(struct cache *cache, struct model *model,
                                   const struct stored *stored, struct disk_file *disk_file,
                                   struct error *error)
{
    const struct state_file *state = &stored->state;
    if (!page_name_is_set(&state->name)) {
        error_set(error, RECURD_DAMAGED, "it is not a page");
        return NULL;
    }
    struct snapshot *page = page_find(cache, &state->name);
    if (page) {
        state_dir_rename(&cache->state_dir, disk_file, FILE_GONE);
        return snapshot_retain(cache, page);
    }
    const struct prompt *tokens = stored->tokens;
    const struct page_spec spec = {state->name, state->below, tokens ? tokens->ids : NULL,
                                   tokens ? tokens->count : 0, state_file_pages(state)->bytes};
    page = page_create(cache, model, &spec, error);
    if (!page)
        return NULL;
    disk_file->edition = disk_note(state, NOTE_EDITION);
    state_dir_rename(&cache->state_dir, disk_file, FILE_PAGE);
    snapshot_add_file(cache, page, disk_file);
    return page_publish(cache, page);
}

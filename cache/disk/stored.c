#include "cache/disk/stored.h"

#include <stdlib.h>

static recurd_status read_tensor(const struct disk_reader *file, const struct state_file *state,
                                 const struct safetensors_entry *entry, void **data,
                                 struct error *error)
{
    if (disk_read(file, state->header_bytes + entry->offset, entry->bytes, data, error))
        return error->status;
    return state_file_verify(state, entry, *data, error);
}

static recurd_status read_tokens(const struct disk_reader *file, const struct state_file *state,
                                 struct prompt **tokens, struct error *error)
{
    const struct safetensors_entry *entry = state_file_tokens(state);
    void *ids = NULL;
    if (entry && read_tensor(file, state, entry, &ids, error) == RECURD_OK)
        *tokens = prompt_create(ids, entry->bytes / sizeof(int32_t), state->salt, error);
    free(ids);
    return entry && !*tokens ? error->status : RECURD_OK;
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
    *stored = (struct stored){0};
    if (disk_read_header(file, &stored->state, error))
        return error->status;
    stored->is_open = true;
    if (read_tokens(file, &stored->state, &stored->tokens, error))
        return error->status;
    return read_drafts(file, stored, error);
}

void stored_close(struct stored *stored)
{
    for (size_t layer = 0; stored->drafts && layer < stored->state.layer_count; layer++)
        free((void *)stored->drafts[layer].data);
    free(stored->drafts);
    prompt_release(stored->tokens);
    if (stored->is_open)
        state_file_close(&stored->state);
}

const char *stored_tenant(const struct stored *stored)
{
    const char *tenant = safetensors_metadata(&stored->state.tensors, NOTE_TENANT);
    return tenant ? tenant : "";
}

static struct snapshot *describe_snapshot(struct cache *cache, struct model *model,
                                          const struct state_file *state, struct error *error)
{
    struct attachments attachments;
    if (attachments_of_file(state, &attachments, error))
        return NULL;
    struct snapshot *snapshot = snapshot_create(cache, model, &attachments, error);
    free((void *)attachments.entries);
    for (int32_t layer = 0; snapshot && layer < model->layer_count; layer++)
        snapshot->positions[layer] = state->positions[layer];
    if (snapshot)
        snapshot->unverified = true;
    return snapshot;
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
    struct checkpoint *made =
        snapshot ? checkpoint_create(cache, snapshot, stored->tokens, error) : NULL;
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

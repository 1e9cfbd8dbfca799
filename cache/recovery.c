#include "cache/recovery.h"

#include "cache/disk.h"
#include "cache/model_file.h"
#include "cache/residence.h"

#include <errno.h>
#include <stdlib.h>

struct found {
    uint64_t number;
    enum record_role role;
};

struct listing {
    struct found *files;
    size_t count;
    size_t capacity;
};

static int visit(void *argument, const char *name)
{
    struct listing *listing = argument;
    struct found found;
    if (!folder_read_name(name, &found.number, &found.role))
        return 0;
    if (listing->count == listing->capacity) {
        const size_t capacity = 2 * listing->capacity + 64;
        struct found *files = reallocarray(listing->files, capacity, sizeof *files);
        if (!files)
            return ENOMEM;
        *listing = (struct listing){files, listing->count, capacity};
    }
    listing->files[listing->count++] = found;
    return 0;
}

/* Models first, and then in the order in which they were written. */
static int compare(const void *left, const void *right)
{
    const struct found *a = left;
    const struct found *b = right;
    const int by_kind = (b->role == RECORD_MODEL) - (a->role == RECORD_MODEL);
    return by_kind ? by_kind : (a->number > b->number) - (a->number < b->number);
}

static recurd_status recover_model(struct cache *cache, const struct disk_file *file,
                                   struct record *record, struct error *error)
{
    void *bytes = NULL;
    struct model *model = NULL;
    const bool failed = disk_read(file, 0, file->bytes, &bytes, error) ||
                        model_file_parse(bytes, file->bytes, &model, error) ||
                        cache_define(cache, model, &model, error);
    free(bytes);
    if (failed && error->status != RECURD_CONFLICT)
        return error->status;
    if (failed || model->record)
        return error_set(error, RECURD_DAMAGED, "another file defines a model of that name");
    model->record = record;
    return RECURD_OK;
}

static recurd_status read_tensor(const struct disk_file *file, const struct state_file *state,
                                 const struct safetensors_entry *entry, void **data,
                                 struct error *error)
{
    if (disk_read(file, state->header_bytes + entry->offset, entry->bytes, data, error))
        return error->status;
    return state_file_verify(state, entry, *data, error);
}

static recurd_status read_tokens(const struct disk_file *file, const struct state_file *state,
                                 struct prompt **tokens, struct error *error)
{
    const struct safetensors_entry *entry = state_file_tokens(state);
    void *ids = NULL;
    if (entry && read_tensor(file, state, entry, &ids, error) == RECURD_OK)
        *tokens = prompt_create(ids, entry->bytes / sizeof(int32_t), state->salt, error);
    free(ids);
    return entry && !*tokens ? error->status : RECURD_OK;
}

static recurd_status read_drafts(const struct disk_file *file, const struct state_file *state,
                                 struct checkpoint *checkpoint, struct error *error)
{
    for (size_t layer = 0; layer < state->layer_count; layer++) {
        if (state->drafted[layer] == 0)
            continue;
        if (!checkpoint->drafts)
            checkpoint->drafts = calloc(state->layer_count, sizeof *checkpoint->drafts);
        if (!checkpoint->drafts)
            return error_set(error, RECURD_NO_MEMORY, "no memory for drafts");
        const struct safetensors_entry *entry = state_file_draft(state, layer);
        void *data = NULL;
        const recurd_status status = read_tensor(file, state, entry, &data, error);
        checkpoint->drafts[layer] = (struct state_draft){state->drafted[layer], data, entry->bytes};
        checkpoint->whole = false;
        if (status)
            return status;
    }
    return RECURD_OK;
}

static struct image *describe_image(struct cache *cache, struct model *model,
                                    const struct state_file *state, struct error *error)
{
    struct attachments attachments;
    if (attachments_of_file(state, &attachments, error))
        return NULL;
    struct image *image = image_create(cache, model, &attachments, error);
    free((void *)attachments.entries);
    for (int32_t layer = 0; image && layer < model->layer_count; layer++)
        image->positions[layer] = state->positions[layer];
    if (image)
        image->unverified = true;
    return image;
}

static recurd_status find_owner(struct cache *cache, struct model *model, const char *id,
                                struct sequence **owner, struct error *error)
{
    if (!id)
        return error_set(error, RECURD_DAMAGED, "it names no sequence");
    if (cache_find(cache, model->tenant, id, owner, error) &&
        cache_admit(cache, model, id, owner, error))
        return error->status;
    if ((*owner)->model != model)
        return error_set(error, RECURD_DAMAGED, "sequence \"%.128s\" belongs to another model", id);
    (*owner)->stored = true;
    return RECURD_OK;
}

static recurd_status enlist(struct cache *cache, const struct state_file *state,
                            struct checkpoint *checkpoint, struct record *record,
                            struct error *error)
{
    struct sequence *owner = NULL;
    if (record->role != RECORD_PREFIX &&
        find_owner(cache, checkpoint->image->model, state->id, &owner, error))
        return error->status;
    record->serial = checkpoint->serial = disk_note(state, NOTE_SERIAL);
    record->edition = checkpoint->edition = disk_note(state, NOTE_EDITION);
    if (record->edition > cache->latest_serial)
        cache->latest_serial = record->edition;
    folder_attach(record, checkpoint->image);
    checkpoint_set_record(cache, checkpoint, record);
    checkpoint_list(cache, checkpoint, owner);
    checkpoint_index(cache, checkpoint);
    if (!owner && !checkpoint->indexed)
        checkpoint_drop(cache, checkpoint);
    return RECURD_OK;
}

static recurd_status recover_checkpoint(struct cache *cache, const struct disk_file *file,
                                        const struct state_file *state, struct record *record,
                                        struct error *error)
{
    const char *tenant = safetensors_metadata(&state->tensors, NOTE_TENANT);
    struct model *model = NULL;
    if (cache_find_model(cache, tenant ? tenant : "", state->model, &model, error))
        return error_set(error, RECURD_DAMAGED, "its model \"%.128s\" has no file", state->model);
    struct prompt *tokens = NULL;
    if (disk_check_model(state, model, error) || read_tokens(file, state, &tokens, error))
        return error->status;
    struct image *image = describe_image(cache, model, state, error);
    struct checkpoint *checkpoint = image ? checkpoint_create(cache, image, tokens, error) : NULL;
    const bool failed = !checkpoint || read_drafts(file, state, checkpoint, error) ||
                        enlist(cache, state, checkpoint, record, error);
    checkpoint_release(cache, checkpoint);
    image_release(cache, image);
    prompt_release(tokens);
    return failed ? error->status : RECURD_OK;
}

static recurd_status recover_state(struct cache *cache, const struct disk_file *file,
                                   struct record *record, struct error *error)
{
    struct state_file state;
    if (disk_read_header(file, &state, error))
        return error->status;
    const recurd_status status = recover_checkpoint(cache, file, &state, record, error);
    state_file_close(&state);
    return status;
}

static recurd_status recover_file(struct cache *cache, struct found found, struct error *error)
{
    struct folder *folder = &cache->folder;
    const struct record_name name = folder_name(found.number, found.role);
    struct record *record = folder_add(folder, found.number, found.role, 0, error);
    if (!record)
        return error->status;
    struct disk_file file;
    recurd_status status = disk_open(cache, name, &file, error);
    if (status == RECURD_OK) {
        folder_resize(folder, record, file.bytes);
        if (found.role == RECORD_SCRATCH)
            folder_discard(folder, record, RECORD_GONE);
        else
            status = found.role == RECORD_MODEL ? recover_model(cache, &file, record, error)
                                                : recover_state(cache, &file, record, error);
        disk_close(&file);
    }
    if (status == RECURD_OK)
        return RECURD_OK;
    folder_discard(folder, record, RECORD_DAMAGED); /* after a failure, no sweep will come */
    if (status != RECURD_DAMAGED)
        return status == RECURD_STORAGE ? status : error_wrap(error, "%s", name.text);
    cache->counters.damaged_files++;
    cache_warn(cache, "%s is damaged: %s; it is set aside as %s", name.text, error->message,
               folder_name(found.number, RECORD_DAMAGED).text);
    return RECURD_OK;
}

/* What a killed daemon renamed is visible, but not yet safe from a power cut; hence the sync. */
recurd_status recovery_run(struct cache *cache, struct error *error)
{
    const struct cache_io *io = &cache->io;
    struct listing listing = {0};
    recurd_status status = folder_failure(io->sync_folder(io->context), "sync", "it", error);
    if (status == RECURD_OK)
        status = folder_failure(io->list(io->context, visit, &listing), "list", "it", error);
    if (listing.count > 0)
        qsort(listing.files, listing.count, sizeof *listing.files, compare);
    for (size_t i = 0; status == RECURD_OK && i < listing.count; i++) {
        if (listing.files[i].number > cache->folder.latest_number)
            cache->folder.latest_number = listing.files[i].number;
        if (listing.files[i].role != RECORD_DAMAGED)
            status = recover_file(cache, listing.files[i], error);
    }
    free(listing.files);

    int64_t cursor = 0;
    for (struct sequence *each; (each = cache_next(cache, &cursor)) != NULL;) {
        checkpoint_trim_saves(cache, each);
        residence_reset(cache, each, TAILQ_LAST(&each->checkpoints, checkpoint_list));
    }
    return status;
}

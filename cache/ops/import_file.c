#include "cache/ops/import_file.h"

#include "cache/disk/stored.h"
#include "cache/engine/evict.h"
#include "cache/engine/residency.h"
#include "cache/ops/saving.h"

#include <stdlib.h>
#include <string.h>

struct adoption {
    struct record *record; /* NULL once it is an image's */
    struct record_name name;
    size_t bytes;
    struct stored stored;
};

recurd_status adoption_reserve(struct cache *cache, struct model *model, bool is_sequence,
                               struct record **record, struct error *error)
{
    if (is_sequence && (budget_check(cache, model, model->slot_bytes, 0, error) ||
                        budget_check_save(cache, model, model->slot_bytes, error)))
        return error->status;
    *record = folder_add(&cache->folder, 0, RECORD_SCRATCH, 0, error);
    return *record ? RECURD_OK : error->status;
}

static recurd_status read_header(struct errand *errand, struct error *error)
{
    struct adoption *self = errand->state;
    struct disk_file file;
    if (disk_open(errand->cache, self->name, &file, error))
        return error->status;
    self->bytes = file.bytes;
    const recurd_status status = stored_read(&file, &self->stored, error);
    disk_close(&file);
    return status;
}

static recurd_status start_reading(struct errand *errand)
{
    return move_start(errand, (struct move){IO_THREAD_DISK, read_header});
}

static recurd_status describe(struct errand *errand)
{
    struct stored *stored = &((struct adoption *)errand->state)->stored;
    const char *id = stored->state.id;
    if (strcmp(stored_tenant(stored), errand->model->tenant) != 0 ||
        (errand->sequence ? !id || strcmp(id, errand->sequence->id) != 0 : !stored->tokens))
        return error_set(&errand->error, RECURD_DAMAGED, "its file holds something else");
    struct checkpoint *made = stored_describe(errand->cache, errand->model, stored, &errand->error);
    errand_set_checkpoint(errand, made);
    checkpoint_release(errand->cache, made);
    return errand->checkpoint ? RECURD_OK : errand->error.status;
}

static recurd_status count_file(struct errand *errand)
{
    struct adoption *self = errand->state;
    const recurd_status status = room_make_on_disk(errand, errand->image, NULL);
    if (status)
        return status;
    folder_resize(&errand->cache->folder, self->record, self->bytes);
    stored_attach(errand->cache, &self->stored, errand->checkpoint, self->record);
    self->record = NULL;
    return RECURD_OK;
}

static recurd_status verify(struct errand *errand)
{
    const recurd_status status = room_verify(errand, errand->image);
    if (status || !image_is_lost(errand->image))
        return status;
    return error_set(&errand->error, RECURD_DAMAGED, "its file does not match its checksums");
}

static recurd_status enlist(struct errand *errand)
{
    struct cache *cache = errand->cache;
    struct checkpoint *checkpoint = errand->checkpoint;
    if (errand->model->undefined)
        return error_set(&errand->error, RECURD_NOT_FOUND, "its model has been undefined");
    checkpoint_list(cache, checkpoint, errand->sequence);
    checkpoint_index(cache, checkpoint);
    if (errand->sequence) {
        residence_reset(cache, errand->sequence, checkpoint);
    } else if (!checkpoint->indexed) {
        checkpoint_drop(cache, checkpoint);
        return RECURD_OK;
    }
    return saving_start_checkpoint(
        cache, checkpoint, errand->sequence ? RECORD_SAVE : RECORD_PREFIX, NULL, &errand->error);
}

static void end(struct errand *errand)
{
    struct adoption *self = errand->state;
    stored_close(&self->stored);
    if (self->record)
        folder_discard(&errand->cache->folder, self->record, RECORD_GONE);
    if (errand->sequence)
        errand_delete_if_failed(errand, errand->sequence);
}

recurd_status cache_adopt(struct cache *cache, struct model *model, const char *id,
                          struct record *record, const struct order *order, struct error *error)
{
    static errand_step_fn *const steps[] = {
        errand_await_turn, start_reading, describe, count_file, verify, enlist, NULL};
    static const struct errand_plan plans[] = {{steps + 1, end}, {steps, end, true}};
    struct sequence *sequence = NULL;
    struct error absent;
    if (cache->stopping || model->undefined)
        return error_set(error, RECURD_UNAVAILABLE,
                         "the daemon is stopping, or the model has gone");
    if (id && cache_find(cache, model->tenant, id, &sequence, &absent) == RECURD_OK)
        return error_set(error, RECURD_CONFLICT, "a sequence of that id was made here meanwhile");
    if (id && cache_create(cache, model, id, &sequence, error))
        return error->status;
    struct adoption *self = calloc(1, sizeof *self);
    struct errand *errand =
        self ? errand_start(cache, &plans[id != NULL], sequence, order, error) : NULL;
    if (!errand) {
        free(self);
        if (sequence)
            cache_delete(cache, sequence);
        return error_set(error, RECURD_NO_MEMORY, "no memory to take in a state file");
    }
    *self = (struct adoption){record, folder_name(record->number, RECORD_SCRATCH)};
    errand->state = self;
    errand->model = model_retain(model);
    return RECURD_OK;
}
